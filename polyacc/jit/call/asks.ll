; What host code calls before it uses elements of an array. This file goes on from `glue.ll`.

declare ptr @memcpy(ptr, ptr, i64)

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

; Whether the call has arguments on a GPU, which the arrays that it makes are to follow. Only then is no journal kept.
define i64 @polyacc_follows(ptr %call) #0 {
  %table = %call->table
  %unkept = icmp eq i64 %table->journal, 0
  %result = zext i1 %unkept to i64
  ret i64 %result
}

; Host code at `lines` is about to use this memory.
define i64 @polyacc_ask(ptr %record, ptr %call, i64 %start, i64 %stop, i64 %use, i64 %lines) #0 {
entry:
  %count = call i64 @polyacc_lacks(ptr %call, i64 %start, i64 %stop, i64 %use)
  %present = icmp eq i64 %count, 0
  br i1 %present, label %exit, label %tell
tell:
  %result = call i64 @between(
    ptr %record, ptr %record->on_ask, ptr %call, i64 %start, i64 %stop, i64 %use, i64 %lines)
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
  %asked = call i64 @between(
    ptr %record, ptr %record->on_ask, ptr %call, i64 %start, i64 %stop, i64 %use, i64 %lines)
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
  %direction = select i1 %inwards, i64 $OUT, i64 $IN
  %outer = call ptr @charge(ptr %record, ptr &%record->accounts[$DEVICE], i64 0)
  call void @count(ptr %record, i64 %direction, i64 %size)
  %turn = call i1 @take_turn()
  %lock = call i32 @PyGILState_Ensure()
  %thread = call ptr @PyEval_SaveThread()
  %copied = call i32 %function(i64 %target, i64 %source, i64 %size, ptr %table->stream)
  %waited = call i32 %table->cuStreamSynchronize(ptr %table->stream)
  call void @PyEval_RestoreThread(ptr %thread)
  call void @PyGILState_Release(i32 %lock)
  call void @end_turn(i1 %turn)
  call ptr @charge(ptr %record, ptr %outer, i64 0)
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
