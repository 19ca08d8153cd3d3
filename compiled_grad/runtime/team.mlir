// How the threads of `team.py` share a kernel's workgroups. A function's prologue defines %0, %1 and %64,
// the C library's functions, and the address of each of the team's fields.

llvm.mlir.global private constant @address("$placeholder") {alignment = 8 : i64, sym_visibility = "private"}

// Stands in for a kernel. IREE calls it for each workgroup.
llvm.func internal @share(%function: !llvm.ptr, %environment: !llvm.ptr, %dispatch: !llvm.ptr, %workgroup: !llvm.ptr) attributes {no_inline, sym_visibility = "private"} {
  %holder = llvm.mlir.addressof @address : !llvm.ptr
  %team = llvm.load volatile %holder : !llvm.ptr -> i64
  %unlinked = llvm.mlir.constant($unlinked : i64) : i64
  %has_team = llvm.icmp "ne" %team, %unlinked : i64
  llvm.cond_br %has_team, ^linked, ^unlinked
^linked:
  llvm.call @lead(%function, %environment, %dispatch, %workgroup) : (!llvm.ptr, !llvm.ptr, !llvm.ptr, !llvm.ptr) -> ()
  llvm.return
^unlinked:
  %_ = llvm.call %function(%environment, %dispatch, %workgroup) : !llvm.ptr, (!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
  llvm.return
}

// The call for the first workgroup runs them all.
llvm.func internal @lead(%function: !llvm.ptr, %environment: !llvm.ptr, %dispatch: !llvm.ptr, %workgroup: !llvm.ptr) attributes {no_inline, sym_visibility = "private"} {
  $prologue
  %id = llvm.load %workgroup : !llvm.ptr -> i32
  %id64 = llvm.zext %id : i32 to i64
  %is_first = llvm.icmp "eq" %id64, %0 : i64
  llvm.cond_br %is_first, ^first, ^done
^first:
  %count_x = llvm.getelementptr %dispatch[3] : (!llvm.ptr) -> !llvm.ptr, i32  // IREE's `workgroup_count_x`
  %count32 = llvm.load %count_x : !llvm.ptr -> i32
  %count = llvm.zext %count32 : i32 to i64
  %was_busy = llvm.atomicrmw xchg %busy, %1 acquire : !llvm.ptr, i64
  %is_ours = llvm.icmp "eq" %was_busy, %0 : i64
  llvm.cond_br %is_ours, ^publish, ^alone(%0 : i64)
^alone(%number: i64):  // another caller has the team
  llvm.call @run(%function, %environment, %dispatch, %number) : (!llvm.ptr, !llvm.ptr, !llvm.ptr, i64) -> ()
  %next = llvm.add %number, %1 : i64
  %is_last = llvm.icmp "eq" %next, %count : i64
  llvm.cond_br %is_last, ^done, ^alone(%next : i64)
^publish:
  llvm.store %function, %kernel : !llvm.ptr, !llvm.ptr
  llvm.store %environment, %kernel_environment : !llvm.ptr, !llvm.ptr
  llvm.store %dispatch, %kernel_dispatch : !llvm.ptr, !llvm.ptr
  llvm.store %count, %workgroups atomic monotonic <alignment = 8> : i64, !llvm.ptr
  llvm.store %count, %unfinished : i64, !llvm.ptr
  %limit = llvm.shl %1, %count : i64
  %all = llvm.sub %limit, %1 : i64
  llvm.store %all, %unclaimed atomic seq_cst <alignment = 8> : i64, !llvm.ptr
  %asleep = llvm.load %needs_rousing atomic seq_cst <alignment = 8> : !llvm.ptr -> i64
  %is_awake = llvm.icmp "eq" %asleep, %0 : i64
  llvm.cond_br %is_awake, ^work, ^rouse
^rouse:
  llvm.call @rouse() : () -> ()
  llvm.br ^work
^work:
  %_ = llvm.call @take(%0) : (i64) -> i1
  llvm.br ^wait(%1 : i64)
^wait(%polls: i64):
  %left = llvm.load %unfinished atomic acquire <alignment = 8> : !llvm.ptr -> i64
  %is_finished = llvm.icmp "eq" %left, %0 : i64
  llvm.cond_br %is_finished, ^release, ^pause
^pause:
  %more = llvm.call @pause(%polls) : (i64) -> i64
  llvm.br ^wait(%more : i64)
^release:
  llvm.store %0, %busy atomic release <alignment = 8> : i64, !llvm.ptr
  llvm.br ^done
^done:
  llvm.return
}

// Runs workgroups until all are claimed, and says whether there were any. Each thread starts at its own place,
// so it meets the same data in kernel after kernel. A claim is always of the present kernel, however late.
llvm.func internal @take(%me: i64) -> i1 attributes {no_inline, sym_visibility = "private"} {
  $prologue
  %false = llvm.mlir.constant(false) : i1
  %true = llvm.mlir.constant(true) : i1
  llvm.br ^look(%false : i1)
^look(%found: i1):
  %open = llvm.load %unclaimed atomic acquire <alignment = 8> : !llvm.ptr -> i64
  %is_empty = llvm.icmp "eq" %open, %0 : i64
  llvm.cond_br %is_empty, ^done, ^claim
^claim:
  %count = llvm.load %workgroups atomic monotonic <alignment = 8> : !llvm.ptr -> i64
  %size = llvm.load %threads atomic monotonic <alignment = 8> : !llvm.ptr -> i64
  %scaled = llvm.mul %me, %count : i64
  %start = llvm.udiv %scaled, %size : i64
  %rotated = llvm.intr.fshr(%open, %open, %start) : (i64, i64, i64) -> i64
  %distance = "llvm.intr.cttz"(%rotated) <{is_zero_poison = true}> : (i64) -> i64
  %place = llvm.add %start, %distance : i64
  %number = llvm.urem %place, %64 : i64
  %bit = llvm.shl %1, %number : i64
  %ones = llvm.sub %0, %1 : i64
  %others = llvm.xor %bit, %ones : i64
  %before = llvm.atomicrmw _and %unclaimed, %others acquire : !llvm.ptr, i64
  %won = llvm.and %before, %bit : i64
  %is_lost = llvm.icmp "eq" %won, %0 : i64
  llvm.cond_br %is_lost, ^look(%true : i1), ^run
^run:
  %function = llvm.load %kernel : !llvm.ptr -> !llvm.ptr
  %environment = llvm.load %kernel_environment : !llvm.ptr -> !llvm.ptr
  %dispatch = llvm.load %kernel_dispatch : !llvm.ptr -> !llvm.ptr
  llvm.call @run(%function, %environment, %dispatch, %number) : (!llvm.ptr, !llvm.ptr, !llvm.ptr, i64) -> ()
  %_ = llvm.atomicrmw sub %unfinished, %1 release : !llvm.ptr, i64
  llvm.br ^look(%true : i1)
^done:
  llvm.return %found : i1
}

// Of its workgroup's state, a kernel reads only the first field: the number.
llvm.func internal @run(%function: !llvm.ptr, %environment: !llvm.ptr, %dispatch: !llvm.ptr, %number: i64) attributes {sym_visibility = "private"} {
  $prologue
  %workgroup = llvm.alloca %64 x i8 {alignment = 16 : i64} : (i64) -> !llvm.ptr
  %id = llvm.trunc %number : i64 to i32
  llvm.store %id, %workgroup : i32, !llvm.ptr
  %_ = llvm.call %function(%environment, %dispatch, %workgroup) : !llvm.ptr, (!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
  llvm.return
}

// Wakes the helpers, and starts those that are missing. Started here, they flush denormals as IREE's threads do.
llvm.func internal @rouse() attributes {no_inline, sym_visibility = "private"} {
  $prologue
  %handle = llvm.alloca %1 x !llvm.ptr : (i64) -> !llvm.ptr
  %null = llvm.mlir.zero : !llvm.ptr
  %ours = llvm.mlir.addressof $help : !llvm.ptr
  %_0 = llvm.cmpxchg %helper_code, %null, %ours monotonic monotonic : !llvm.ptr, !llvm.ptr
  %main = llvm.load %helper_code : !llvm.ptr -> !llvm.ptr
  %_1 = llvm.call %pthread_mutex_lock(%mutex) : !llvm.ptr, (!llvm.ptr) -> i32
  llvm.store %0, %needs_rousing atomic seq_cst <alignment = 8> : i64, !llvm.ptr
  %_2 = llvm.call %pthread_mutex_unlock(%mutex) : !llvm.ptr, (!llvm.ptr) -> i32
  %_3 = llvm.call %pthread_cond_broadcast(%condition) : !llvm.ptr, (!llvm.ptr) -> i32
  llvm.br ^count
^count:
  %last = llvm.load %helpers : !llvm.ptr -> i64
  %me = llvm.add %last, %1 : i64
  %size = llvm.load %threads atomic monotonic <alignment = 8> : !llvm.ptr -> i64
  %is_missing = llvm.icmp "ult" %me, %size : i64
  llvm.cond_br %is_missing, ^start, ^done
^start:  // if the system refuses a thread, the others take its share
  %argument = llvm.inttoptr %me : i64 to !llvm.ptr
  %_4 = llvm.call %pthread_create(%handle, %attributes, %main, %argument) : !llvm.ptr, (!llvm.ptr, !llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
  llvm.store %me, %helpers : i64, !llvm.ptr
  llvm.br ^count
^done:
  llvm.return
}

// A helper's whole life. It sleeps after about a millisecond without work, and while the team has no room for it.
llvm.func internal @help(%me: i64) attributes {sym_visibility = "private"} {
  $prologue
  %patience = llvm.mlir.constant(16384 : i64) : i64
  llvm.br ^poll(%1 : i64)
^poll(%polls: i64):
  %size = llvm.load %threads atomic monotonic <alignment = 8> : !llvm.ptr -> i64
  %is_member = llvm.icmp "ult" %me, %size : i64
  %is_patient = llvm.icmp "ult" %polls, %patience : i64
  %goes_on = llvm.and %is_member, %is_patient : i1
  llvm.cond_br %goes_on, ^work, ^rest
^work:
  %found = llvm.call @take(%me) : (i64) -> i1
  %idle = llvm.select %found, %1, %polls : i1, i64
  %more = llvm.call @pause(%idle) : (i64) -> i64
  llvm.br ^poll(%more : i64)
^rest:
  %_0 = llvm.call %pthread_mutex_lock(%mutex) : !llvm.ptr, (!llvm.ptr) -> i32
  %new_size = llvm.load %threads atomic monotonic <alignment = 8> : !llvm.ptr -> i64
  %is_wanted = llvm.icmp "ult" %me, %new_size : i64
  %wanted = llvm.zext %is_wanted : i1 to i64
  %_1 = llvm.atomicrmw _or %needs_rousing, %wanted seq_cst : !llvm.ptr, i64
  %open = llvm.load %unclaimed atomic seq_cst <alignment = 8> : !llvm.ptr -> i64
  %has_work = llvm.icmp "ne" %open, %0 : i64
  %stays_up = llvm.and %is_wanted, %has_work : i1
  llvm.cond_br %stays_up, ^rise, ^sleep
^sleep:
  %_2 = llvm.call %pthread_cond_wait(%condition, %mutex) : !llvm.ptr, (!llvm.ptr, !llvm.ptr) -> i32
  llvm.br ^rise
^rise:
  %_3 = llvm.call %pthread_mutex_unlock(%mutex) : !llvm.ptr, (!llvm.ptr) -> i32
  llvm.br ^poll(%1 : i64)
}

// Counts a poll. It offers the core to others only after a long wait, since they may keep it for milliseconds.
llvm.func internal @pause(%polls: i64) -> i64 attributes {no_inline, sym_visibility = "private"} {
  $prologue
  $relax
  %period = llvm.mlir.constant(512 : i64) : i64
  %phase = llvm.urem %polls, %period : i64
  %is_due = llvm.icmp "eq" %phase, %0 : i64
  llvm.cond_br %is_due, ^yield, ^done
^yield:
  %_ = llvm.call %sched_yield() : !llvm.ptr, () -> i32
  llvm.br ^done
^done:
  %next = llvm.add %polls, %1 : i64
  llvm.return %next : i64
}
