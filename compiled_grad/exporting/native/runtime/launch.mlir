// How an entry runs a kernel. A job is the kernel's record, its bindings, and its constants; the record is the
// kernel's address and the number of its workgroups.

// Runs every workgroup. Only a C library has kernels with several, and its frame has a function to share them.
llvm.func internal @launch(%frame: !llvm.ptr, %job: !llvm.ptr, %record: !llvm.ptr) attributes {no_inline} {
  %zero = llvm.mlir.constant(0 : i32) : i32
  %one = llvm.mlir.constant(1 : i32) : i32
  llvm.store %record, %job : !llvm.ptr, !llvm.ptr
  %count_at = llvm.getelementptr %record[1] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr
  %count = llvm.load %count_at : !llvm.ptr -> i32
  %is_small = llvm.icmp "eq" %count, %one : i32
  llvm.cond_br %is_small, ^alone, ^together
^alone:
  llvm.call @workgroup(%job, %zero) : (!llvm.ptr, i32) -> ()
  llvm.return
^together:
  %share_at = llvm.getelementptr %frame[$share] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr
  %share = llvm.load %share_at : !llvm.ptr -> !llvm.ptr
  %team_at = llvm.getelementptr %frame[$team] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr
  %team = llvm.load %team_at : !llvm.ptr -> !llvm.ptr
  %task = llvm.mlir.addressof @workgroup : !llvm.ptr
  llvm.call %share(%team, %task, %job, %count) : !llvm.ptr, (!llvm.ptr, !llvm.ptr, !llvm.ptr, i32) -> ()
  llvm.return
}

// Calls the kernel as IREE's runtime would. Of its workgroup's state, a kernel reads only the number.
llvm.func internal @workgroup(%job: !llvm.ptr, %number: i32) {
  %one = llvm.mlir.constant(1 : i32) : i32
  %room = llvm.mlir.constant(128 : i32) : i32
  %environment = llvm.alloca %room x i8 {alignment = 16 : i64} : (i32) -> !llvm.ptr
  %workgroup = llvm.alloca %room x i8 {alignment = 16 : i64} : (i32) -> !llvm.ptr
  %dispatch = llvm.alloca %one x $dispatch {alignment = 16 : i64} : (i32) -> !llvm.ptr
  %record = llvm.load %job : !llvm.ptr -> !llvm.ptr
  %kernel = llvm.load %record : !llvm.ptr -> !llvm.ptr
  %count_at = llvm.getelementptr %record[1] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr
  %count = llvm.load %count_at : !llvm.ptr -> i32
  %bindings = llvm.getelementptr %job[0, 1] : (!llvm.ptr) -> !llvm.ptr, $job_type
  %constants = llvm.getelementptr %job[0, 2] : (!llvm.ptr) -> !llvm.ptr, $job_type
  %blank = llvm.mlir.zero : $dispatch
  %counted = llvm.insertvalue %count, %blank[4] : $dispatch
  %with_constants = llvm.insertvalue %constants, %counted[9] : $dispatch
  %state = llvm.insertvalue %bindings, %with_constants[10] : $dispatch
  llvm.store %state, %dispatch : $dispatch, !llvm.ptr
  llvm.store %number, %workgroup : i32, !llvm.ptr
  %_ = llvm.call %kernel(%environment, %dispatch, %workgroup) : !llvm.ptr, (!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
  llvm.return
}
