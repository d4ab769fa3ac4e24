; The thread pool, which all compiled regions share. The structures are in `abi/pool.py`, and `abi/layouts.py` explains
; the notation.
;
; The caller publishes a job by setting `offer`. A thread claims a task by lowering that by one, and only then reads the
; job, which cannot change until the claimed task is `done`. So a thread's number is below the job's threads.

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i64 @llvm.smin.i64(i64, i64)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallNoArgs(ptr)
declare i32 @PyObject_IsTrue(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare void @Py_DecRef(ptr)
declare i32 @sched_yield()
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

; Every binary has these functions, and their time goes to atomics and system calls, which no optimiser shortens.
attributes #0 = { noinline optnone }

; The number of threads that a launch may use, or -1 if Python has raised. Once the workers exist, this runs no
; bytecode, because that could pass the GIL to another thread.
define internal i64 @pool.start(ptr %pool) #0 {
entry:
  %lock = call i32 @PyGILState_Ensure()
  %counter = %pool->counter
  %unknown = icmp eq ptr %counter, null
  br i1 %unknown, label %find, label %count
find:
  %found = call ptr @PyObject_CallNoArgs(ptr %pool->find_counter)
  %truth = call i32 @PyObject_IsTrue(ptr %found)
  call void @Py_DecRef(ptr %found)
  %usual = %pool->wanted
  %absent = icmp eq i32 %truth, 0
  br i1 %absent, label %compare, label %python
count:
  %narrow = call i32 %counter()
  %counted = sext i32 %narrow to i64
  br label %compare
compare:
  %wanted = phi i64 [ %usual, %find ], [ %counted, %count ]
  %last = sub i64 %wanted, 1
  %enough = icmp ult i64 %last, %pool->existing
  br i1 %enough, label %exit, label %python
python:
  %answer = call ptr @PyObject_CallNoArgs(ptr %pool->start_workers)
  %raised = icmp eq ptr %answer, null
  br i1 %raised, label %exit, label %unbox
unbox:
  %started = call i64 @PyLong_AsLongLong(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  br label %exit
exit:
  %threads = phi i64 [ %wanted, %compare ], [ -1, %python ], [ %started, %unbox ]
  call void @PyGILState_Release(i32 %lock)
  ret i64 %threads
}

; Whether an offer has a task for the thread with this number.
define internal i1 @pool.includes(i64 %offer, i64 %number) #0 {
  %remaining = trunc i64 %offer to i32
  %threads = lshr i64 %offer, 32
  %some = icmp ne i32 %remaining, 0
  %allowed = icmp slt i64 %number, %threads
  %included = and i1 %some, %allowed
  ret i1 %included
}

define internal i1 @pool.wanted(ptr %pool, i64 %number) #0 {
  %offer = load atomic i64, ptr &%pool->offer seq_cst, align 8
  %wanted = call i1 @pool.includes(i64 %offer, i64 %number)
  ret i1 %wanted
}

; Run tasks until none is left to claim.
define internal void @pool.drain(ptr %pool, i64 %number) #0 {
entry:
  br label %look
look:
  %offer = load atomic i64, ptr &%pool->offer monotonic, align 8
  %wanted = call i1 @pool.includes(i64 %offer, i64 %number)
  br i1 %wanted, label %claim, label %exit
claim:
  %fewer = sub i64 %offer, 1
  %attempt = cmpxchg ptr &%pool->offer, i64 %offer, i64 %fewer acquire monotonic
  %claimed = extractvalue { i64, i1 } %attempt, 1
  br i1 %claimed, label %run, label %look
run:
  %remaining = and i64 %offer, 4294967295
  %task = sub i64 %pool->tasks, %remaining
  call void %pool->function(i64 %task, i64 %number, ptr %pool->arguments)
  atomicrmw add ptr &%pool->done, i64 1 release
  br label %look
exit:
  ret void
}

; A worker's main loop. It spins for about a millisecond, so that a host loop finds it awake, and then sleeps.
; Once woken it spins again even if the tasks are gone, or each launch of such a loop would wake it in vain.
; It joins a doubtful job only if that is still under way a hundredth of this time later.
define ptr @pool.work(ptr %pool) #0 {
entry:
  %last = atomicrmw add ptr &%pool->last_worker, i64 1 monotonic
  %number = add i64 %last, 1
  br label %look
look:
  %idle = phi i32 [ 0, %entry ], [ 0, %run ], [ %longer, %pause ], [ 0, %wake ], [ 0, %hesitate ]
  %seen = phi i64 [ 0, %entry ], [ %seen, %run ], [ %seen, %pause ], [ %seen, %wake ], [ %doubtful, %hesitate ]
  %wanted = call i1 @pool.wanted(ptr %pool, i64 %number)
  br i1 %wanted, label %consider, label %pause
consider:
  %doubtful = load atomic i64, ptr &%pool->doubtful monotonic, align 8
  %proven = icmp eq i64 %doubtful, %seen
  br i1 %proven, label %run, label %hesitate
hesitate:
  %waited = phi i32 [ 0, %consider ], [ %further, %hesitate ]
  call i32 @sched_yield()
  %further = add i32 %waited, 1
  %early = icmp slt i32 %further, 20
  br i1 %early, label %hesitate, label %look
run:
  call void @pool.drain(ptr %pool, i64 %number)
  br label %look
pause:
  call i32 @sched_yield()
  %longer = add i32 %idle, 1
  %patient = icmp slt i32 %longer, 2000
  br i1 %patient, label %look, label %doze
doze:
  call i32 @pthread_mutex_lock(ptr &%pool->mutex)
  atomicrmw add ptr &%pool->sleepers, i64 1 seq_cst
  %needed = call i1 @pool.wanted(ptr %pool, i64 %number)
  br i1 %needed, label %wake, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr &%pool->condition, ptr &%pool->mutex)
  %latest = load atomic i64, ptr &%pool->offer seq_cst, align 8
  %threads = lshr i64 %latest, 32
  %allowed = icmp slt i64 %number, %threads
  br i1 %allowed, label %wake, label %sleep
wake:
  atomicrmw sub ptr &%pool->sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr &%pool->mutex)
  br label %look
}

; Call `function(task, thread, arguments)` for every task. If another caller has the pool, this thread does them all.
; Sleepers are roused only if too few are awake for the tasks, since that takes the caller longer the more there are.
define internal void @pool.run(ptr %pool, ptr %function, ptr %arguments, i64 %tasks, i64 %threads) #0 {
entry:
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %take, label %alone
take:
  %busy = atomicrmw xchg ptr &%pool->busy, i64 1 acquire
  %free = icmp eq i64 %busy, 0
  br i1 %free, label %publish, label %alone
alone:
  %task = phi i64 [ 0, %entry ], [ 0, %take ], [ %next, %alone ]
  call void %function(i64 %task, i64 0, ptr %arguments)
  %next = add i64 %task, 1
  %unfinished = icmp slt i64 %next, %tasks
  br i1 %unfinished, label %alone, label %exit
publish:
  %pool->done = 0
  %pool->tasks = %tasks
  %pool->function = %function
  %pool->arguments = %arguments
  %upper = shl i64 %threads, 32
  %offer = or i64 %upper, %tasks
  store atomic i64 %offer, ptr &%pool->offer seq_cst, align 8
  %sleepers = load atomic i64, ptr &%pool->sleepers seq_cst, align 8
  %awake = sub i64 %pool->existing, %sleepers
  %useful = call i64 @llvm.smin.i64(i64 %tasks, i64 %threads)
  %too.few = icmp slt i64 %awake, %useful
  br i1 %too.few, label %rouse, label %help
rouse:
  call i32 @pthread_mutex_lock(ptr &%pool->mutex)
  call i32 @pthread_cond_broadcast(ptr &%pool->condition)
  call i32 @pthread_mutex_unlock(ptr &%pool->mutex)
  br label %help
help:
  call void @pool.drain(ptr %pool, i64 0)
  br label %wait
wait:
  %done = load atomic i64, ptr &%pool->done acquire, align 8
  %all = icmp eq i64 %done, %tasks
  br i1 %all, label %release, label %pause
pause:
  call i32 @sched_yield()
  br label %wait
release:
  store atomic i64 0, ptr &%pool->busy release, align 8
  br label %exit
exit:
  ret void
}

; The same for tasks whose length the data decides. The caller begins alone, and gets help if they prove long.
define internal void @pool.try(ptr %pool, ptr %function, ptr %arguments, i64 %tasks, i64 %threads) #0 {
  atomicrmw add ptr &%pool->doubtful, i64 1 monotonic
  call void @pool.run(ptr %pool, ptr %function, ptr %arguments, i64 %tasks, i64 %threads)
  ret void
}

define internal void @pool.copy.megabyte(i64 %task, i64 %thread, ptr %copy) #0 {
  %offset = shl i64 %task, 20
  %left = sub i64 %copy->bytes, %offset
  %last = icmp slt i64 %left, 1048576
  %own = select i1 %last, i64 %left, i64 1048576
  %to = getelementptr i8, ptr %copy->target, i64 %offset
  %from = getelementptr i8, ptr %copy->source, i64 %offset
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %own, i1 false)
  ret void
}

define internal void @pool.copy(ptr %pool, ptr %target, ptr %source, i64 %bytes, i64 %threads) #0 {
entry:
  %copy = alloca %Copy
  %small = icmp sle i64 %bytes, 1048576
  br i1 %small, label %direct, label %shared
direct:
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  ret void
shared:
  %copy->target = %target
  %copy->source = %source
  %copy->bytes = %bytes
  %padded = add i64 %bytes, 1048575
  %tasks = lshr i64 %padded, 20
  call void @pool.run(ptr %pool, ptr @pool.copy.megabyte, ptr %copy, i64 %tasks, i64 %threads)
  ret void
}
