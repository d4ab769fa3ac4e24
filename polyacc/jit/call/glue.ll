; What a decorated function calls on entry, on exit and at each region.
; The structures are in `glue.py` and `abi/table.py`. A result below zero means that Python has raised.

@polyacc_turn = external global %Turn
@polyacc_handover = external global %Handover
@format = private constant [6 x i8] c"LLLLL\00"

declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyGILState_Check()
declare i64 @PyThread_get_thread_ident()
declare ptr @PyThread_tss_get(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare i64 @PyLong_AsLongLong(ptr)
declare void @Py_DecRef(ptr)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

; For what a tiny call does not run. Optimising these too would take three times as long.
attributes #0 = { noinline optnone }

; Before anything that may let go of the GIL. A call that has no GIL gets no turn, and needs none.
define internal i1 @take_turn() {
entry:
  %locked = call i32 @PyGILState_Check()
  %unlocked = icmp eq i32 %locked, 0
  br i1 %unlocked, label %without, label %look
look:
  %free = icmp eq i64 @polyacc_turn->holder, 0
  br i1 %free, label %take, label %without
take:
  @polyacc_turn->holder = call i64 @PyThread_get_thread_ident()
  ret i1 true
without:
  ret i1 false
}

define internal void @end_turn(i1 %taken) {
entry:
  br i1 %taken, label %give, label %exit
give:
  @polyacc_turn->holder = 0
  br label %exit
exit:
  ret void
}

; Wait until no other thread holds the turn. With `queue`, first let those go who are waiting already.
define internal i64 @await_turn(i1 %queue) #0 {
entry:
  %locked = call i32 @PyGILState_Check()
  %unlocked = icmp eq i32 %locked, 0
  %thread = call i64 @PyThread_get_thread_ident()
  br i1 %unlocked, label %exit, label %look
look:
  %yields = phi i1 [ %queue, %entry ], [ false, %woken ]
  %holder = load volatile i64, ptr &@polyacc_turn->holder
  %held = icmp ne i64 %holder, 0
  %hindered = or i1 %held, %yields
  %foreign = icmp ne i64 %holder, %thread
  %waits = and i1 %hindered, %foreign
  br i1 %waits, label %wait, label %exit
wait:
  atomicrmw add ptr &@polyacc_turn->waiting, i64 1 monotonic
  %answer = call ptr @PyObject_CallNoArgs(ptr @polyacc_turn->wait)
  atomicrmw sub ptr &@polyacc_turn->waiting, i64 1 monotonic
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
  %waiting = load volatile i64, ptr &@polyacc_turn->waiting
  %alone = icmp sle i64 %waiting, 0
  br i1 %alone, label %exit, label %wait
wait:
  %result = call i64 @await_turn(i1 true)
  ret i64 %result
exit:
  ret i64 0
}

define internal i64 @python(ptr %callback, ptr %call, i64 %a, i64 %b, i64 %c, i64 %d) #0 {
entry:
  %turn = call i1 @take_turn()
  %lock = call i32 @PyGILState_Ensure()
  %object = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
    ptr %callback, ptr @format, ptr %call, i64 %a, i64 %b, i64 %c, i64 %d)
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

; These two do what their namesakes in `runtime/meter.ll` do, if the signature is metered.
define internal ptr @charge(ptr %record, ptr %account, i64 %calls) alwaysinline {
entry:
  %unmetered = icmp eq ptr %record->charge, null
  br i1 %unmetered, label %exit, label %change
change:
  %outer = call ptr %record->charge(ptr %account, i64 %calls)
  ret ptr %outer
exit:
  ret ptr null
}

define internal void @count(ptr %record, i64 %what, i64 %amount) alwaysinline {
entry:
  %unmetered = icmp eq ptr %record->count, null
  br i1 %unmetered, label %exit, label %add
add:
  call void %record->count(i64 %what, i64 %amount)
  br label %exit
exit:
  ret void
}

; Python's work between regions is that of moving arrays, so its time is the device's.
define internal i64 @between(ptr %record, ptr %callback, ptr %call, i64 %a, i64 %b, i64 %c, i64 %d) #0 {
  %outer = call ptr @charge(ptr %record, ptr &%record->accounts[$DEVICE], i64 0)
  %result = call i64 @python(ptr %callback, ptr %call, i64 %a, i64 %b, i64 %c, i64 %d)
  call ptr @charge(ptr %record, ptr %outer, i64 0)
  ret i64 %result
}

define internal i64 @tell(ptr %record, ptr %call, i64 %event) #0 {
  %result = call i64 @between(ptr %record, ptr %record->on_event, ptr %call, i64 %event, i64 0, i64 0, i64 0)
  ret i64 %result
}

; For Python, which holds the GIL. ctypes could release it, but would then lose what the program raises.
define i32 @polyacc_run_unlocked(ptr %run, ptr %frame, ptr %pool) #0 {
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 %run(ptr %frame, ptr %pool)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i32 %status
}

; The `call` has been zeroed. It has to leave, also if this raises.
define i64 @polyacc_enter(ptr %record, ptr %call) {
entry:
  %call->is_entered = 1
  %call->outer = call ptr @charge(ptr %record, ptr &%record->accounts[$NUMBA], i64 0)
  %call->patience = %record->patience
  %unheard = icmp eq ptr %record->push_range, null
  br i1 %unheard, label %turn, label %range
range:
  call i32 %record->push_range(ptr %record->name)
  br label %turn
turn:
  %holder = load volatile i64, ptr &@polyacc_turn->holder
  %free = icmp eq i64 %holder, 0
  br i1 %free, label %look, label %wait
wait:
  %waited = call i64 @await_turn(i1 false)
  %interrupted = icmp slt i64 %waited, 0
  br i1 %interrupted, label %raised, label %look
raised:
  ret i64 -1
look:
  %unused = icmp eq ptr @polyacc_handover->key, null
  br i1 %unused, label %check, label %find
find:
  %offer = call ptr @PyThread_tss_get(ptr @polyacc_handover->key)
  %none = icmp eq ptr %offer, null
  br i1 %none, label %check, label %compare
compare:
  %ours = icmp eq i64 %offer->function, %record->function
  br i1 %ours, label %take, label %check
take:
  %offer->function = 0
  %call->table = %offer->table
  %call->patience = $PATIENCE
  %blind = icmp eq i64 %record->asks, 0
  br i1 %blind, label %tell, label %check
check:
  %quiet = icmp eq i64 %record->wants_entry, 0
  br i1 %quiet, label %exit, label %tell
tell:
  %result = call i64 @tell(ptr %record, ptr %call, i64 $ENTER)
  ret i64 %result
exit:
  ret i64 0
}

define internal i1 @is_open(ptr %call) alwaysinline {
entry:
  %table = %call->table
  %none = icmp eq ptr %table, null
  br i1 %none, label %closed, label %look
look:
  %open = icmp ne i64 %table->is_open, 0
  ret i1 %open
closed:
  ret i1 false
}

; Tell Python while an exception is under way, and keep that exception.
define internal void @tell_quietly(ptr %record, ptr %call, i64 %event) #0 {
entry:
  %type.at = alloca ptr
  %value.at = alloca ptr
  %traceback.at = alloca ptr
  %open = call i1 @is_open(ptr %call)
  br i1 %open, label %tell, label %exit
tell:
  %turn = call i1 @take_turn()
  %lock = call i32 @PyGILState_Ensure()
  call void @PyErr_Fetch(ptr %type.at, ptr %value.at, ptr %traceback.at)
  call i64 @tell(ptr %record, ptr %call, i64 %event)
  %type = load ptr, ptr %type.at
  %value = load ptr, ptr %value.at
  %traceback = load ptr, ptr %traceback.at
  call void @PyErr_Restore(ptr %type, ptr %value, ptr %traceback)
  call void @PyGILState_Release(i32 %lock)
  call void @end_turn(i1 %turn)
  br label %exit
exit:
  ret void
}

; `status` is what the function is about to return. At -1, Python has raised already.
; Ctrl-C can strike before the first line of a callback, so one that raises is followed by `ABANDON`.
define internal i64 @conclude(ptr %record, ptr %call, i64 %status) alwaysinline {
entry:
  %interrupted = icmp eq i64 %status, -1
  br i1 %interrupted, label %salvage, label %look
salvage:
  call void @tell_quietly(ptr %record, ptr %call, i64 $LEAVE)
  br label %raised
look:
  %open = call i1 @is_open(ptr %call)
  br i1 %open, label %fetch, label %count
fetch:
  %fetched = call i64 @tell(ptr %record, ptr %call, i64 $LEAVE)
  %lost = icmp slt i64 %fetched, 0
  br i1 %lost, label %raised, label %count
raised:
  call void @tell_quietly(ptr %record, ptr %call, i64 $ABANDON)
  ret i64 -1
count:
  %where = %call->where
  atomicrmw add ptr &%record->calls[%where], i64 1 monotonic
  %idle = icmp eq i64 %where, 0
  %listening = icmp ne i64 %record->wants_idle, 0
  %news = and i1 %idle, %listening
  br i1 %news, label %tell, label %exit
tell:
  %result = call i64 @tell(ptr %record, ptr %call, i64 $IDLE)
  ret i64 %result
exit:
  ret i64 0
}

define i64 @polyacc_leave(ptr %record, ptr %call, i64 %status) {
entry:
  %result = call i64 @conclude(ptr %record, ptr %call, i64 %status)
  call ptr @charge(ptr %record, ptr %call->outer, i64 1)
  %unheard = icmp eq ptr %record->pop_range, null
  br i1 %unheard, label %exit, label %range
range:
  call i32 %record->pop_range()
  br label %exit
exit:
  ret i64 %result
}

; Between regions the arrays are as the program has them, so signal handlers may run.
define internal i32 @launch(ptr %enter, ptr %frame, ptr %table) {
entry:
  %turn = call i1 @take_turn()
  %lock = call i32 @PyGILState_Ensure()
  %raised = call i32 @PyErr_CheckSignals()
  %calm = icmp eq i32 %raised, 0
  br i1 %calm, label %queue, label %exit
queue:
  %queued = call i32 %enter(ptr %frame, ptr %table)
  br label %exit
exit:
  %status = phi i32 [ $INTERRUPTED, %entry ], [ %queued, %queue ]
  call void @PyGILState_Release(i32 %lock)
  call void @end_turn(i1 %turn)
  ret i32 %status
}

; Where a region is to run: on the device if the host `lacks` one of its arrays, and else where it has been `chosen` to.
; The call pays the `toll` for it. A `toll` of 0 renews its patience, if the region gets the place that the slot names.
define i64 @polyacc_place(ptr %slot, ptr %call, i64 %chosen, i64 %lacks, i64 %toll) {
entry:
  %free = icmp eq i64 %lacks, 0
  br i1 %free, label %consider, label %pay
consider:
  %wanted = icmp eq i64 %slot->skip, 0
  %stays = icmp eq i64 %chosen, $NUMBA
  %as.chosen = or i1 %wanted, %stays
  br i1 %as.chosen, label %pay, label %skipped
skipped:
  atomicrmw add ptr &%slot->skipped, i64 1 monotonic
  br label %pay
pay:
  %place = phi i64 [ $DEVICE, %entry ], [ %chosen, %consider ], [ $NUMBA, %skipped ]
  %exempt = icmp eq i64 %toll, 0
  %usual = icmp eq i64 %place, %slot->place
  %renews = and i1 %exempt, %usual
  %due = select i1 %exempt, i64 $USUAL_TOLL, i64 %toll
  %left = sub i64 %call->patience, %due
  %call->patience = select i1 %renews, i64 $PATIENCE, i64 %left
  ret i64 %place
}

; Gives 1 if the region has run, and 0 if numba's loops are to run it.
define i64 @polyacc_region(ptr %record, ptr %slot, ptr %call, ptr %frame, i64 %choice, i64 %lacks) {
entry:
  %outside = icmp eq i64 %call->is_entered, 0
  br i1 %outside, label %come.in, label %run
come.in:
  %patience = %call->patience
  %entered = call i64 @polyacc_enter(ptr %record, ptr %call)
  %call->patience = %patience
  %refused = icmp slt i64 %entered, 0
  br i1 %refused, label %raised, label %run
raised:
  ret i64 -1
run:
  %outer = call ptr @charge(ptr %record, ptr &%record->accounts[%choice], i64 0)
  %result = call i64 @run_region(ptr %slot, ptr %call, ptr %frame, i64 %choice, i64 %lacks)
  %has.run = icmp sgt i64 %result, 0
  %regions = zext i1 %has.run to i64
  call void @count(ptr %record, i64 $REGIONS, i64 %regions)
  call ptr @charge(ptr %record, ptr %outer, i64 0)
  ret i64 %result
}

; Python is told what was returned in the place of the `choice`.
define internal i64 @run_region(ptr %slot, ptr %call, ptr %frame, i64 %choice, i64 %lacks) alwaysinline {
entry:
  %is.cpu = icmp eq i64 %choice, $CPU
  br i1 %is.cpu, label %cpu, label %device
cpu:
  %run = load atomic ptr, ptr &%slot->run acquire, align 8
  %no.run = icmp eq ptr %run, null
  br i1 %no.run, label %unready, label %on.cpu
on.cpu:
  %turn = call i1 @take_turn()
  %ran = call i32 %run(ptr %frame, ptr %slot->pool)
  call void @end_turn(i1 %turn)
  br label %returned
device:
  %enter = load atomic ptr, ptr &%slot->enter acquire, align 8
  %no.enter = icmp eq ptr %enter, null
  %no.table = icmp eq ptr %call->table, null
  %cold = or i1 %no.enter, %no.table
  br i1 %cold, label %unready, label %on.device
on.device:
  %launched = call i32 @launch(ptr %enter, ptr %frame, ptr %call->table)
  br label %returned
unready:
  br label %returned
returned:
  %status = phi i32 [ %ran, %on.cpu ], [ %launched, %on.device ], [ $BROKEN, %unready ]
  switch i32 %status, label %tell [ i32 $DONE, label %done  i32 $INTERRUPTED, label %raised ]
done:
  %call->where = or i64 %call->where, %choice
  ret i64 1
raised:
  ret i64 -1
tell:
  %address = ptrtoint ptr %frame to i64
  %wide = sext i32 %status to i64
  %result = call i64 @python(ptr %slot->callback, ptr %call, i64 %address, i64 %choice, i64 %wide, i64 %lacks)
  ret i64 %result
}
