; The thread pool. Its state belongs to `runtime/threads.py`, and is shared by all compiled regions.
;
; The caller publishes a job by setting `offer`: the threads that may take part in its upper half, and the
; tasks that remain in its lower. A task is claimed by lowering that by one, and only then is the job read,
; which cannot change until the claimed task is `done`. So a thread's number is below the job's threads.

;             0 busy  1 offer  2 done  3 tasks  4 function  5 arguments  6 sleepers
;             7 the Python callable that starts the workers  8 the last worker's number  9 mutex  10 condition
;             11 the threads that exist  12 those wanted  13 a C function that overrules that number, once there is one
;             14 a built-in callable that tells whether there is one by now
%Pool = type { i64, i64, i64, i64, ptr, ptr, i64, ptr, i64, [16 x i64], [16 x i64], i64, i64, ptr, ptr }
;            target, source, bytes
%Copy = type { ptr, ptr, i64 }

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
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

; The threads that a launch may use, or -1 if Python has raised. Bytecode would let other Python threads in, so
; none runs once the workers exist.
define internal i64 @pool.start(ptr %pool) noinline {
entry:
  %starter.at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %existing.at = getelementptr %Pool, ptr %pool, i32 0, i32 11
  %usual.at = getelementptr %Pool, ptr %pool, i32 0, i32 12
  %counter.at = getelementptr %Pool, ptr %pool, i32 0, i32 13
  %finder.at = getelementptr %Pool, ptr %pool, i32 0, i32 14
  %lock = call i32 @PyGILState_Ensure()
  %counter = load ptr, ptr %counter.at
  %unknown = icmp eq ptr %counter, null
  br i1 %unknown, label %find, label %count
find:
  %finder = load ptr, ptr %finder.at
  %found = call ptr @PyObject_CallNoArgs(ptr %finder)
  %truth = call i32 @PyObject_IsTrue(ptr %found)
  call void @Py_DecRef(ptr %found)
  %usual = load i64, ptr %usual.at
  %absent = icmp eq i32 %truth, 0
  br i1 %absent, label %compare, label %python
count:
  %narrow = call i32 %counter()
  %counted = sext i32 %narrow to i64
  br label %compare
compare:
  %wanted = phi i64 [ %usual, %find ], [ %counted, %count ]
  %existing = load i64, ptr %existing.at
  %last = sub i64 %wanted, 1
  %enough = icmp ult i64 %last, %existing
  br i1 %enough, label %exit, label %python
python:
  %starter = load ptr, ptr %starter.at
  %answer = call ptr @PyObject_CallNoArgs(ptr %starter)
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
define internal i1 @pool.includes(i64 %offer, i64 %number) {
  %remaining = trunc i64 %offer to i32
  %threads = lshr i64 %offer, 32
  %some = icmp ne i32 %remaining, 0
  %allowed = icmp slt i64 %number, %threads
  %included = and i1 %some, %allowed
  ret i1 %included
}

define internal i1 @pool.wanted(ptr %pool, i64 %number) {
  %offer.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %offer = load atomic i64, ptr %offer.at seq_cst, align 8
  %wanted = call i1 @pool.includes(i64 %offer, i64 %number)
  ret i1 %wanted
}

; Run tasks until none is left to claim.
define internal void @pool.drain(ptr %pool, i64 %number) noinline {
entry:
  %offer.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %done.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %tasks.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %function.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %arguments.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  br label %look
look:
  %offer = load atomic i64, ptr %offer.at monotonic, align 8
  %wanted = call i1 @pool.includes(i64 %offer, i64 %number)
  br i1 %wanted, label %claim, label %exit
claim:
  %fewer = sub i64 %offer, 1
  %attempt = cmpxchg ptr %offer.at, i64 %offer, i64 %fewer acquire monotonic
  %claimed = extractvalue { i64, i1 } %attempt, 1
  br i1 %claimed, label %run, label %look
run:
  %tasks = load i64, ptr %tasks.at
  %function = load ptr, ptr %function.at
  %arguments = load ptr, ptr %arguments.at
  %remaining = and i64 %offer, 4294967295
  %task = sub i64 %tasks, %remaining
  call void %function(i64 %task, i64 %number, ptr %arguments)
  %before = atomicrmw add ptr %done.at, i64 1 release
  br label %look
exit:
  ret void
}

; A worker looks for tasks for about a millisecond, so that a host loop finds it awake, and then sleeps.
define ptr @pool.work(ptr %pool) {
entry:
  %sleepers.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %last.at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 9
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %last = atomicrmw add ptr %last.at, i64 1 monotonic
  %number = add i64 %last, 1
  br label %look
look:
  %idle = phi i32 [ 0, %entry ], [ 0, %run ], [ %longer, %pause ], [ 0, %wake ]
  %wanted = call i1 @pool.wanted(ptr %pool, i64 %number)
  br i1 %wanted, label %run, label %pause
run:
  call void @pool.drain(ptr %pool, i64 %number)
  br label %look
pause:
  %yielded = call i32 @sched_yield()
  %longer = add i32 %idle, 1
  %patient = icmp slt i32 %longer, 2000
  br i1 %patient, label %look, label %lie.down
lie.down:
  %locked = call i32 @pthread_mutex_lock(ptr %mutex)
  %more = atomicrmw add ptr %sleepers.at, i64 1 seq_cst
  br label %check
check:
  %needed = call i1 @pool.wanted(ptr %pool, i64 %number)
  br i1 %needed, label %wake, label %sleep
sleep:
  %waited = call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %check
wake:
  %less = atomicrmw sub ptr %sleepers.at, i64 1 seq_cst
  %unlocked = call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %look
}

; Call `function(task, thread, arguments)` for every task. If another caller has the pool, this thread does them all.
define internal void @pool.run(ptr %pool, ptr %function, ptr %arguments, i64 %tasks, i64 %threads) noinline {
entry:
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %take, label %alone
take:
  %busy = atomicrmw xchg ptr %pool, i64 1 acquire
  %free = icmp eq i64 %busy, 0
  br i1 %free, label %publish, label %alone
alone:
  %task = phi i64 [ 0, %entry ], [ 0, %take ], [ %next, %alone ]
  call void %function(i64 %task, i64 0, ptr %arguments)
  %next = add i64 %task, 1
  %unfinished = icmp slt i64 %next, %tasks
  br i1 %unfinished, label %alone, label %exit
publish:
  %offer.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %done.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %tasks.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %function.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %arguments.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %sleepers.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 9
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 10
  store i64 0, ptr %done.at
  store i64 %tasks, ptr %tasks.at
  store ptr %function, ptr %function.at
  store ptr %arguments, ptr %arguments.at
  %upper = shl i64 %threads, 32
  %offer = or i64 %upper, %tasks
  store atomic i64 %offer, ptr %offer.at seq_cst, align 8
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %asleep = icmp sgt i64 %sleepers, 0
  br i1 %asleep, label %rouse, label %help
rouse:
  %locked = call i32 @pthread_mutex_lock(ptr %mutex)
  %roused = call i32 @pthread_cond_broadcast(ptr %condition)
  %unlocked = call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %help
help:
  call void @pool.drain(ptr %pool, i64 0)
  br label %wait
wait:
  %done = load atomic i64, ptr %done.at acquire, align 8
  %all = icmp eq i64 %done, %tasks
  br i1 %all, label %release, label %pause
pause:
  %yielded = call i32 @sched_yield()
  br label %wait
release:
  store atomic i64 0, ptr %pool release, align 8
  br label %exit
exit:
  ret void
}

define internal void @pool.copy.megabyte(i64 %task, i64 %thread, ptr %arguments) {
  %copy = load %Copy, ptr %arguments
  %target = extractvalue %Copy %copy, 0
  %source = extractvalue %Copy %copy, 1
  %bytes = extractvalue %Copy %copy, 2
  %offset = shl i64 %task, 20
  %left = sub i64 %bytes, %offset
  %last = icmp slt i64 %left, 1048576
  %own = select i1 %last, i64 %left, i64 1048576
  %to = getelementptr i8, ptr %target, i64 %offset
  %from = getelementptr i8, ptr %source, i64 %offset
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %own, i1 false)
  ret void
}

define internal void @pool.copy(ptr %pool, ptr %target, ptr %source, i64 %bytes, i64 %threads) {
entry:
  %arguments = alloca %Copy
  %small = icmp sle i64 %bytes, 1048576
  br i1 %small, label %direct, label %shared
direct:
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  ret void
shared:
  %first = insertvalue %Copy poison, ptr %target, 0
  %second = insertvalue %Copy %first, ptr %source, 1
  %copy = insertvalue %Copy %second, i64 %bytes, 2
  store %Copy %copy, ptr %arguments
  %padded = add i64 %bytes, 1048575
  %tasks = lshr i64 %padded, 20
  call void @pool.run(ptr %pool, ptr @pool.copy.megabyte, ptr %arguments, i64 %tasks, i64 %threads)
  ret void
}
