; What a decorated function calls on entry, on exit and at each region. `glue.py` has the same structures.
; A result below zero means that Python has raised.

;            where it ran, whether results may stay on the device, whether a session is open, why it last fell back
%Call = type { i64, i64, i64, i64 }
;            the callback, whether it wants to hear of entries and of calls that offload nothing, the calls by where they ran,
;            the function's name, and what pushes and pops an NVTX range if a tool listens
%Record = type { ptr, i64, i64, [8 x i64], ptr, ptr, ptr }
;            the callback, a `run` that needs no Python, its pool, the threads that it would get, when to skip, how often
;            that happened, and where `run` runs
%Slot = type { ptr, ptr, ptr, double, i64, i64, i64 }
;            the thread that holds it, how many wait for it, and the Python function in which they do. See `turns.py`.
%Turn = type { i64, i64, ptr }

@polyacc_turn = external global %Turn
@format = private constant [4 x i8] c"LLL\00"

declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyGILState_Check()
declare i64 @PyThread_get_thread_ident()
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare i64 @PyLong_AsLongLong(ptr)
declare void @Py_DecRef(ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

; Before anything that may let go of the GIL. A call that has no GIL gets no turn, and needs none.
define internal i1 @take_turn() {
entry:
  %locked = call i32 @PyGILState_Check()
  %unlocked = icmp eq i32 %locked, 0
  br i1 %unlocked, label %without, label %look
look:
  %holder = load i64, ptr @polyacc_turn
  %free = icmp eq i64 %holder, 0
  br i1 %free, label %take, label %without
take:
  %thread = call i64 @PyThread_get_thread_ident()
  store i64 %thread, ptr @polyacc_turn
  ret i1 true
without:
  ret i1 false
}

define internal void @end_turn(i1 %taken) {
entry:
  br i1 %taken, label %give, label %exit
give:
  store i64 0, ptr @polyacc_turn
  br label %exit
exit:
  ret void
}

; Wait until no other thread holds the turn. With `queue`, first let those go who are waiting already.
define internal i64 @await_turn(i1 %queue) noinline {
entry:
  %waiting.at = getelementptr %Turn, ptr @polyacc_turn, i32 0, i32 1
  %wait.at = getelementptr %Turn, ptr @polyacc_turn, i32 0, i32 2
  %locked = call i32 @PyGILState_Check()
  %unlocked = icmp eq i32 %locked, 0
  %thread = call i64 @PyThread_get_thread_ident()
  br i1 %unlocked, label %exit, label %look
look:
  %yields = phi i1 [ %queue, %entry ], [ false, %woken ]
  %holder = load volatile i64, ptr @polyacc_turn
  %held = icmp ne i64 %holder, 0
  %hindered = or i1 %held, %yields
  %foreign = icmp ne i64 %holder, %thread
  %waits = and i1 %hindered, %foreign
  br i1 %waits, label %wait, label %exit
wait:
  %wait.function = load ptr, ptr %wait.at
  %fewer = atomicrmw add ptr %waiting.at, i64 1 monotonic
  %answer = call ptr @PyObject_CallNoArgs(ptr %wait.function)
  %more = atomicrmw sub ptr %waiting.at, i64 1 monotonic
  %raised = icmp eq ptr %answer, null
  br i1 %raised, label %exit, label %woken
woken:
  %was.free = call i64 @PyLong_AsLongLong(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  %gave.up = icmp eq i64 %was.free, 0
  br i1 %gave.up, label %exit, label %look
exit:
  %result = phi i64 [ 0, %entry ], [ 0, %look ], [ -1, %wait ], [ 0, %woken ]
  ret i64 %result
}

; For a call from Python. One from compiled code must not queue, as its caller is under way.
define i64 @polyacc_queue() {
entry:
  %waiting.at = getelementptr %Turn, ptr @polyacc_turn, i32 0, i32 1
  %waiting = load volatile i64, ptr %waiting.at
  %alone = icmp sle i64 %waiting, 0
  br i1 %alone, label %exit, label %wait
wait:
  %result = call i64 @await_turn(i1 true)
  ret i64 %result
exit:
  ret i64 0
}

define internal i64 @python(ptr %owner, ptr %call, i64 %first, i64 %second) noinline {
entry:
  %turn = call i1 @take_turn()
  %lock = call i32 @PyGILState_Ensure()
  %callback = load ptr, ptr %owner
  %address = ptrtoint ptr %call to i64
  %object = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %callback, ptr @format, i64 %address, i64 %first, i64 %second)
  %raised = icmp eq ptr %object, null
  br i1 %raised, label %exit, label %unbox
unbox:
  %value = call i64 @PyLong_AsLongLong(ptr %object)
  call void @Py_DecRef(ptr %object)
  br label %exit
exit:
  %result = phi i64 [ -1, %entry ], [ %value, %unbox ]
  call void @PyGILState_Release(i32 %lock)
  call void @end_turn(i1 %turn)
  ret i64 %result
}

; For Python, which holds the GIL. ctypes could release it, but would then lose what the program raises.
define i32 @polyacc_run_unlocked(ptr %run, ptr %frame, ptr %pool) {
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 %run(ptr %frame, ptr %pool)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i32 %status
}

define i64 @polyacc_enter(ptr %record, ptr %call) {
entry:
  store %Call zeroinitializer, ptr %call
  %push.at = getelementptr %Record, ptr %record, i32 0, i32 5
  %push = load ptr, ptr %push.at
  %unheard = icmp eq ptr %push, null
  br i1 %unheard, label %turn, label %range
range:
  %name.at = getelementptr %Record, ptr %record, i32 0, i32 4
  %name = load ptr, ptr %name.at
  %depth = call i32 %push(ptr %name)
  br label %turn
turn:
  %holder = load volatile i64, ptr @polyacc_turn
  %free = icmp eq i64 %holder, 0
  br i1 %free, label %look, label %wait
wait:
  %waited = call i64 @await_turn(i1 false)
  %interrupted = icmp slt i64 %waited, 0
  br i1 %interrupted, label %raised, label %look
raised:
  ret i64 -1
look:
  %wanted.at = getelementptr %Record, ptr %record, i32 0, i32 1
  %wanted = load volatile i64, ptr %wanted.at
  %quiet = icmp eq i64 %wanted, 0
  br i1 %quiet, label %exit, label %tell
tell:
  %result = call i64 @python(ptr %record, ptr %call, i64 0, i64 0)
  ret i64 %result
exit:
  ret i64 0
}

define i64 @polyacc_defer(ptr %record, ptr %call) {
  %deferring.at = getelementptr %Call, ptr %call, i32 0, i32 1
  store i64 1, ptr %deferring.at
  ret i64 0
}

; Gives 1 if the host's arrays are up to date, and 0 if the work since `defer` has to be done again.
define i64 @polyacc_commit(ptr %record, ptr %call) {
entry:
  %deferring.at = getelementptr %Call, ptr %call, i32 0, i32 1
  %open.at = getelementptr %Call, ptr %call, i32 0, i32 2
  store i64 0, ptr %deferring.at
  %open = load i64, ptr %open.at
  %closed = icmp eq i64 %open, 0
  br i1 %closed, label %exit, label %tell
tell:
  %result = call i64 @python(ptr %record, ptr %call, i64 1, i64 0)
  ret i64 %result
exit:
  ret i64 1
}

; Host code is about to use arrays that may be on the GPU.
define i64 @polyacc_touch(ptr %record, ptr %call, i64 %number) {
  %result = call i64 @python(ptr %record, ptr %call, i64 5, i64 %number)
  ret i64 %result
}

; Close the session of a call in which Python has raised, and keep that exception. Ctrl-C can strike before
; the first line of a callback, so Python cannot be relied on to do this itself.
define internal void @abandon(ptr %record, ptr %call) noinline {
entry:
  %type.at = alloca ptr
  %value.at = alloca ptr
  %traceback.at = alloca ptr
  %open.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %open = load i64, ptr %open.at
  %closed = icmp eq i64 %open, 0
  br i1 %closed, label %exit, label %tell
tell:
  %lock = call i32 @PyGILState_Ensure()
  call void @PyErr_Fetch(ptr %type.at, ptr %value.at, ptr %traceback.at)
  %ignored = call i64 @python(ptr %record, ptr %call, i64 3, i64 0)
  %type = load ptr, ptr %type.at
  %value = load ptr, ptr %value.at
  %traceback = load ptr, ptr %traceback.at
  call void @PyErr_Restore(ptr %type, ptr %value, ptr %traceback)
  call void @PyGILState_Release(i32 %lock)
  br label %exit
exit:
  ret void
}

; `status` is what the function is about to return. At -1, Python has raised already.
; Otherwise a session is still open only if numba's code has raised within a scope.
define internal i64 @conclude(ptr %record, ptr %call, i64 %status) alwaysinline {
entry:
  %interrupted = icmp eq i64 %status, -1
  br i1 %interrupted, label %raised, label %look
look:
  %open.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %open = load i64, ptr %open.at
  %closed = icmp eq i64 %open, 0
  br i1 %closed, label %count, label %fetch
fetch:
  %fetched = call i64 @python(ptr %record, ptr %call, i64 2, i64 0)
  %lost = icmp slt i64 %fetched, 0
  br i1 %lost, label %raised, label %count
raised:
  call void @abandon(ptr %record, ptr %call)
  ret i64 -1
count:
  %where = load i64, ptr %call
  %calls.at = getelementptr %Record, ptr %record, i32 0, i32 3, i64 %where
  %before = atomicrmw add ptr %calls.at, i64 1 monotonic
  %wanted.at = getelementptr %Record, ptr %record, i32 0, i32 2
  %wanted = load volatile i64, ptr %wanted.at
  %idle = icmp eq i64 %where, 0
  %listening = icmp ne i64 %wanted, 0
  %news = and i1 %idle, %listening
  br i1 %news, label %tell, label %exit
tell:
  %result = call i64 @python(ptr %record, ptr %call, i64 4, i64 0)
  ret i64 %result
exit:
  ret i64 0
}

define i64 @polyacc_leave(ptr %record, ptr %call, i64 %status) {
  %result = call i64 @conclude(ptr %record, ptr %call, i64 %status)
  %pop.at = getelementptr %Record, ptr %record, i32 0, i32 6
  %pop = load ptr, ptr %pop.at
  %unheard = icmp eq ptr %pop, null
  br i1 %unheard, label %exit, label %range
range:
  %depth = call i32 %pop()
  br label %exit
exit:
  ret i64 %result
}

; Gives 1 if the region has run, 0 if numba's loops are to run it, and 2 if the work since `defer` has to be done again.
; Under target="auto", `choose` gives 0 for numba's loops, 1 for the CPU and 2 for the GPU. Otherwise it is null.
; Python is told what `run` returned, if that failed, and else the choice.
define i64 @polyacc_region(ptr %slot, ptr %call, ptr %frame, ptr %choose) {
entry:
  %deferring.at = getelementptr %Call, ptr %call, i32 0, i32 1
  %open.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %open = load i64, ptr %open.at
  %closed = icmp eq i64 %open, 0
  br i1 %closed, label %consider, label %tell
consider:
  ; 0 never skips, 1 skips unless deferring, and 2 always skips.
  %skip.at = getelementptr %Slot, ptr %slot, i32 0, i32 4
  %skip = load volatile i64, ptr %skip.at
  %deferring = load i64, ptr %deferring.at
  %skipping = icmp sgt i64 %skip, %deferring
  br i1 %skipping, label %skipped, label %weigh
skipped:
  %skipped.at = getelementptr %Slot, ptr %slot, i32 0, i32 5
  %before = atomicrmw add ptr %skipped.at, i64 1 monotonic
  br label %decline
decline:
  store i64 0, ptr %deferring.at
  ret i64 0
weigh:
  %fixed = icmp eq ptr %choose, null
  br i1 %fixed, label %look, label %ask
ask:
  %threads.at = getelementptr %Slot, ptr %slot, i32 0, i32 3
  %threads = load double, ptr %threads.at
  %choice = call i64 %choose(ptr %frame, i64 %deferring, double %threads)
  switch i64 %choice, label %tell [ i64 0, label %decline  i64 1, label %look ]
look:
  %run.at = getelementptr %Slot, ptr %slot, i32 0, i32 1
  %run = load atomic ptr, ptr %run.at acquire, align 8
  %unfilled = icmp eq ptr %run, null
  br i1 %unfilled, label %tell, label %native
native:
  %pool.at = getelementptr %Slot, ptr %slot, i32 0, i32 2
  %pool = load ptr, ptr %pool.at
  %turn = call i1 @take_turn()
  %status = call i32 %run(ptr %frame, ptr %pool)
  call void @end_turn(i1 %turn)
  %wide = sext i32 %status to i64
  switch i32 %status, label %tell [ i32 0, label %done  i32 -1, label %raised ]
done:
  %where = load i64, ptr %call
  %place.at = getelementptr %Slot, ptr %slot, i32 0, i32 6
  %place = load i64, ptr %place.at
  %also = or i64 %where, %place
  store i64 %also, ptr %call
  store i64 0, ptr %deferring.at
  ret i64 1
raised:
  ret i64 -1
tell:
  %tried = phi i64 [ 2, %entry ], [ %choice, %ask ], [ 1, %look ], [ %wide, %native ]
  %address = ptrtoint ptr %frame to i64
  %result = call i64 @python(ptr %slot, ptr %call, i64 %address, i64 %tried)
  ret i64 %result
}
