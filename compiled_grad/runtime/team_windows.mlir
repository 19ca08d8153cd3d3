// What `team.mlir` needs of POSIX, by Windows' functions. Those have another calling convention than IREE's code.

llvm.func internal @pthread_create(%handle: !llvm.ptr, %unused: !llvm.ptr, %main: !llvm.ptr, %argument: !llvm.ptr) -> i32 attributes {sym_visibility = "private"} {
  $prologue
  %null = llvm.mlir.zero : !llvm.ptr
  %stack = llvm.mlir.constant($stack_bytes : i64) : i64
  %reserves = llvm.mlir.constant(65536 : i32) : i32  // STACK_SIZE_PARAM_IS_A_RESERVATION
  %result = llvm.call win64cc %CreateThread(%null, %stack, %main, %argument, %reserves, %null) : !llvm.ptr, (!llvm.ptr, i64, !llvm.ptr, !llvm.ptr, i32, !llvm.ptr) -> i32
  llvm.return %result : i32
}

// Here a thread does not inherit its creator's mode for denormals.
llvm.func internal win64cc @help_on_windows(%me: i64) attributes {sym_visibility = "private"} {
  %one = llvm.mlir.constant(1 : i64) : i64
  %flushing = llvm.mlir.constant(0x9FC0 : i32) : i32
  %control = llvm.alloca %one x i32 : (i64) -> !llvm.ptr
  llvm.store %flushing, %control : i32, !llvm.ptr
  llvm.call_intrinsic "llvm.x86.sse.ldmxcsr"(%control) : (!llvm.ptr) -> ()
  llvm.call @help(%me) : (i64) -> ()
  llvm.return
}

llvm.func internal @pthread_mutex_lock(%lock: !llvm.ptr) -> i32 attributes {sym_visibility = "private"} {
  $prologue
  %result = llvm.call win64cc %AcquireSRWLockExclusive(%lock) : !llvm.ptr, (!llvm.ptr) -> i32
  llvm.return %result : i32
}

llvm.func internal @pthread_mutex_unlock(%lock: !llvm.ptr) -> i32 attributes {sym_visibility = "private"} {
  $prologue
  %result = llvm.call win64cc %ReleaseSRWLockExclusive(%lock) : !llvm.ptr, (!llvm.ptr) -> i32
  llvm.return %result : i32
}

llvm.func internal @pthread_cond_wait(%variable: !llvm.ptr, %lock: !llvm.ptr) -> i32 attributes {sym_visibility = "private"} {
  $prologue
  %forever = llvm.mlir.constant(-1 : i64) : i64
  %result = llvm.call win64cc %SleepConditionVariableSRW(%variable, %lock, %forever, %0) : !llvm.ptr, (!llvm.ptr, !llvm.ptr, i64, i64) -> i32
  llvm.return %result : i32
}

llvm.func internal @pthread_cond_broadcast(%variable: !llvm.ptr) -> i32 attributes {sym_visibility = "private"} {
  $prologue
  %result = llvm.call win64cc %WakeAllConditionVariable(%variable) : !llvm.ptr, (!llvm.ptr) -> i32
  llvm.return %result : i32
}

llvm.func internal @sched_yield() -> i32 attributes {sym_visibility = "private"} {
  $prologue
  %result = llvm.call win64cc %SwitchToThread() : !llvm.ptr, () -> i32
  llvm.return %result : i32
}
