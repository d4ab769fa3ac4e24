; What a decorated function calls on entry, on exit, at each region and before it uses an array.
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
declare ptr @memcpy(ptr, ptr, i64)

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

define internal i64 @tell(ptr %record, ptr %call, i64 %event) #0 {
  %result = call i64 @python(ptr %record->on_event, ptr %call, i64 %event, i64 0, i64 0, i64 0)
  ret i64 %result
}

; For Python, which holds the GIL. ctypes could release it, but would then lose what the program raises.
define i32 @polyacc_run_unlocked(ptr %run, ptr %frame, ptr %pool) #0 {
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 %run(ptr %frame, ptr %pool)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i32 %status
}

define i64 @polyacc_enter(ptr %record, ptr %call) {
entry:
  store %Call zeroinitializer, ptr %call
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

; The number of buffers that deny host code this use of this memory. The last of them is stored at `found`.
define internal i64 @obstacles(ptr %table, i64 %start, i64 %stop, i64 %use, ptr %found) #0 {
entry:
  br label %test
test:
  %k = phi i64 [ 0, %entry ], [ %next, %look ]
  %count = phi i64 [ 0, %entry ], [ %counted, %look ]
  %last = phi ptr [ null, %entry ], [ %latest, %look ]
  %more = icmp slt i64 %k, %table->count
  br i1 %more, label %look, label %exit
look:
  %row = getelementptr %Row, ptr %table->rows, i64 %k
  %next = add i64 %k, 1
  %low = icmp ult i64 %start, %row->stop
  %high = icmp ugt i64 %stop, %row->start
  %overlaps = and i1 %low, %high
  %denied = and i64 %use, %row->denies
  %denies = icmp ne i64 %denied, 0
  %hinders = and i1 %overlaps, %denies
  %one = zext i1 %hinders to i64
  %counted = add i64 %count, %one
  %latest = select i1 %hinders, ptr %row, ptr %last
  br label %test
exit:
  store ptr %last, ptr %found
  ret i64 %count
}

; Whether host code would have to ask for this memory. After a fault, the call may have no table any more.
define i64 @polyacc_lacks(ptr %call, i64 %start, i64 %stop, i64 %use) #0 {
entry:
  %found = alloca ptr
  %none = icmp eq ptr %call->table, null
  br i1 %none, label %exit, label %look
look:
  %count = call i64 @obstacles(ptr %call->table, i64 %start, i64 %stop, i64 %use, ptr %found)
  ret i64 %count
exit:
  ret i64 0
}

; Host code at `lines` is about to use this memory.
define i64 @polyacc_ask(ptr %record, ptr %call, i64 %start, i64 %stop, i64 %use, i64 %lines) #0 {
entry:
  %count = call i64 @polyacc_lacks(ptr %call, i64 %start, i64 %stop, i64 %use)
  %present = icmp eq i64 %count, 0
  br i1 %present, label %exit, label %tell
tell:
  %result = call i64 @python(ptr %record->on_ask, ptr %call, i64 %start, i64 %stop, i64 %use, i64 %lines)
  ret i64 %result
exit:
  ret i64 0
}

; The same for one element, which moves alone if it can. The result is 0, or the row to `put` it in once it is written.
define i64 @polyacc_ask_element(ptr %record, ptr %call, i64 %start, i64 %stop, i64 %use, i64 %lines) #0 {
entry:
  %found = alloca ptr
  %table = %call->table
  %count = call i64 @obstacles(ptr %table, i64 %start, i64 %stop, i64 %use, ptr %found)
  switch i64 %count, label %whole [ i64 0, label %present  i64 1, label %consider ]
present:
  ret i64 0
consider:
  %row = load ptr, ptr %found
  %reads = icmp eq i64 %use, $READ
  %writable = icmp ne i64 %row->is_writable, 0
  %allowed = or i1 %reads, %writable
  %low = icmp uge i64 %start, %row->valid_start
  %high = icmp ule i64 %stop, %row->valid_stop
  %valid = and i1 %low, %high
  %both = mul i64 2, $ELEMENT_BYTES
  %after = add i64 %table->journal, %both
  %room = icmp ule i64 %after, %table->journal_end
  %budget = icmp sgt i64 %table->elements, 0
  %possible = and i1 %allowed, %valid
  %cheap = and i1 %room, %budget
  %moves = and i1 %possible, %cheap
  br i1 %moves, label %alone, label %whole
whole:
  %asked = call i64 @python(ptr %record->on_ask, ptr %call, i64 %start, i64 %stop, i64 %use, i64 %lines)
  ret i64 %asked
alone:
  %table->elements = sub i64 %table->elements, 1
  call void @note(ptr %table, i64 $OLD_ELEMENT, i64 %start, i64 %stop)
  br i1 %reads, label %get, label %later
get:
  %got = call i64 @move(ptr %record, ptr %call, ptr %row, i64 %start, i64 %stop, i1 true)
  ret i64 %got
later:
  %address = ptrtoint ptr %row to i64
  ret i64 %address
}

define i64 @polyacc_put(ptr %record, ptr %call, i64 %start, i64 %stop, i64 %address) #0 {
  %row = inttoptr i64 %address to ptr
  call void @note(ptr %call->table, i64 $NEW_ELEMENT, i64 %start, i64 %stop)
  %result = call i64 @move(ptr %record, ptr %call, ptr %row, i64 %start, i64 %stop, i1 false)
  ret i64 %result
}

; Add the host's value of an element to the journal, if one is kept.
define internal void @note(ptr %table, i64 %tag, i64 %start, i64 %stop) {
entry:
  %element = inttoptr i64 %table->journal to ptr
  %unkept = icmp eq ptr %element, null
  br i1 %unkept, label %exit, label %add
add:
  %element->tag = %tag
  %element->size = sub i64 %stop, %start
  %element->address = %start
  %host = inttoptr i64 %start to ptr
  call ptr @memcpy(ptr &%element->value, ptr %host, i64 %element->size)
  %table->journal = add i64 %table->journal, $ELEMENT_BYTES
  br label %exit
exit:
  ret void
}

; Copy one element from or to the device, and wait for it, also if the copy fails: it may have been queued.
define internal i64 @move(ptr %record, ptr %call, ptr %row, i64 %start, i64 %stop, i1 %inwards) #0 {
entry:
  %popped = alloca ptr
  %table = %call->table
  %pushed = call i32 %table->cuCtxPushCurrent(ptr %table->context)
  %current = icmp eq i32 %pushed, 0
  br i1 %current, label %copy, label %failed
copy:
  %size = sub i64 %stop, %start
  %theirs = add i64 %start, %row->shift
  %target = select i1 %inwards, i64 %start, i64 %theirs
  %source = select i1 %inwards, i64 %theirs, i64 %start
  %function = select i1 %inwards, ptr %table->cuMemcpyDtoHAsync, ptr %table->cuMemcpyHtoDAsync
  %position = select i1 %inwards, i64 $cuMemcpyDtoHAsync, i64 $cuMemcpyHtoDAsync
  %turn = call i1 @take_turn()
  %lock = call i32 @PyGILState_Ensure()
  %thread = call ptr @PyEval_SaveThread()
  %copied = call i32 %function(i64 %target, i64 %source, i64 %size, ptr %table->stream)
  %waited = call i32 %table->cuStreamSynchronize(ptr %table->stream)
  call void @PyEval_RestoreThread(ptr %thread)
  call void @PyGILState_Release(i32 %lock)
  call void @end_turn(i1 %turn)
  call i32 %table->cuCtxPopCurrent(ptr %popped)
  %queued = icmp eq i32 %copied, 0
  br i1 %queued, label %arrive, label %failed
arrive:
  %arrived = icmp eq i32 %waited, 0
  br i1 %arrived, label %compare, label %failed
compare:
  %unkept = icmp eq i64 %row->baseline, 0
  br i1 %unkept, label %exit, label %keep
keep:
  %kept = add i64 %start, %row->baseline
  %baseline = inttoptr i64 %kept to ptr
  %host = inttoptr i64 %start to ptr
  call ptr @memcpy(ptr %baseline, ptr %host, i64 %size)
  br label %exit
exit:
  ret i64 0
failed:
  %status = phi i32 [ %pushed, %entry ], [ %copied, %copy ], [ %waited, %arrive ]
  %where = phi i64 [ $cuCtxPushCurrent, %entry ], [ %position, %copy ], [ $cuStreamSynchronize, %arrive ]
  %table->failure = sext i32 %status to i64
  %table->failed_in = %where
  %table->is_torn = 1
  %result = call i64 @tell(ptr %record, ptr %call, i64 $FAULT)
  ret i64 %result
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

; Gives 1 if the region has run, and 0 if numba's loops are to run it. A region goes to the device if the host `lacks`
; one of its arrays, and else where `choose` or the slot says. Python is told that place, and what was returned there.
define i64 @polyacc_region(ptr %slot, ptr %call, ptr %frame, ptr %choose, i64 %lacks) {
entry:
  %free = icmp eq i64 %lacks, 0
  br i1 %free, label %consider, label %device
consider:
  %wanted = icmp eq i64 %slot->skip, 0
  br i1 %wanted, label %weigh, label %skipped
skipped:
  atomicrmw add ptr &%slot->skipped, i64 1 monotonic
  br label %decline
decline:
  ret i64 0
weigh:
  %usual = %slot->place
  %fixed = icmp eq ptr %choose, null
  br i1 %fixed, label %go, label %ask
ask:
  %chosen = call i64 %choose(ptr %frame, double %slot->threads)
  br label %go
go:
  %choice = phi i64 [ %usual, %weigh ], [ %chosen, %ask ]
  switch i64 %choice, label %decline [ i64 $CPU, label %cpu  i64 $DEVICE, label %device ]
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
  %wish = phi i64 [ $CPU, %cpu ], [ $DEVICE, %device ]
  br label %returned
returned:
  %place = phi i64 [ $CPU, %on.cpu ], [ $DEVICE, %on.device ], [ %wish, %unready ]
  %status = phi i32 [ %ran, %on.cpu ], [ %launched, %on.device ], [ $BROKEN, %unready ]
  switch i32 %status, label %tell [ i32 $DONE, label %done  i32 $INTERRUPTED, label %raised ]
done:
  %call->where = or i64 %call->where, %place
  ret i64 1
raised:
  ret i64 -1
tell:
  %address = ptrtoint ptr %frame to i64
  %wide = sext i32 %status to i64
  %result = call i64 @python(ptr %slot->callback, ptr %call, i64 %address, i64 %place, i64 %wide, i64 %lacks)
  ret i64 %result
}
