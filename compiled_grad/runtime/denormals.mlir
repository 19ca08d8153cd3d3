// Stands in for a kernel, and may stop the flushing of denormals while it runs. `denormals.py` fills in how it
// decides, and how the thread's floating-point control register is copied to memory and back.

llvm.mlir.global private constant @setting("$placeholder") {alignment = 8 : i64, sym_visibility = "private"}

llvm.func internal @keep_denormals(%kernel: !llvm.ptr, %environment: !llvm.ptr, %dispatch: !llvm.ptr, %workgroup: !llvm.ptr) attributes {no_inline, sym_visibility = "private"} {
  %one = llvm.mlir.constant(1 : i64) : i64
  %control = llvm.alloca %one x i32 : (i64) -> !llvm.ptr
  $decide
  llvm.cond_br %keeps, ^keep, ^flush
^flush:
  %_0 = llvm.call %kernel(%environment, %dispatch, %workgroup) {no_inline} : !llvm.ptr, (!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
  llvm.return
^keep:
  llvm.call @read_control(%control) : (!llvm.ptr) -> ()
  %before = llvm.load %control : !llvm.ptr -> i32
  %others = llvm.mlir.constant($other_bits : i32) : i32
  %during = llvm.and %before, %others : i32
  llvm.store %during, %control : i32, !llvm.ptr
  llvm.call @write_control(%control) : (!llvm.ptr) -> ()
  %_1 = llvm.call %kernel(%environment, %dispatch, %workgroup) {no_inline} : !llvm.ptr, (!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
  llvm.store %before, %control : i32, !llvm.ptr
  llvm.call @write_control(%control) : (!llvm.ptr) -> ()
  llvm.return
}

llvm.func internal @read_control(%control: !llvm.ptr) attributes {sym_visibility = "private"} {
  $read
  llvm.return
}

llvm.func internal @write_control(%control: !llvm.ptr) attributes {sym_visibility = "private"} {
  $write
  llvm.return
}
