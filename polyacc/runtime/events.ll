; Timing for profiles. The structures are in `abi/timers.py`, and `abi/layouts.py` explains the notation.

declare i32 @clock_gettime(i32, ptr)

define i64 @now() {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 $CLOCK, ptr %time)
  %both = load [2 x i64], ptr %time
  %seconds = extractvalue [2 x i64] %both, 0
  %fraction = extractvalue [2 x i64] %both, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

define internal void @add(ptr %timer, i64 %time) {
  atomicrmw min ptr &%timer->minimum, i64 %time monotonic
  atomicrmw max ptr &%timer->maximum, i64 %time monotonic
  atomicrmw add ptr &%timer->total, i64 %time monotonic
  atomicrmw add ptr &%timer->calls, i64 1 release
  ret void
}

define void @add_since(ptr %timer, i64 %start) {
  %now = call i64 @now()
  %time = sub i64 %now, %start
  call void @add(ptr %timer, i64 %time)
  ret void
}

define internal ptr @lap(ptr %ring, i64 %number) {
  %slot = urem i64 %number, $LAPS
  %lap = &%ring->laps[%slot]
  ret ptr %lap
}

; Wait for the oldest laps and add them to their timers, until at most `unread` are left.
define i32 @read_laps(ptr %ring, i64 %unread) {
entry:
  %milliseconds.at = alloca float
  br label %test
test:
  %left = sub i64 %ring->ended, %ring->read
  %more = icmp sgt i64 %left, %unread
  br i1 %more, label %oldest, label %exit
oldest:
  %lap = call ptr @lap(ptr %ring, i64 %ring->read)
  %ring->read = add i64 %ring->read, 1
  %waited = call i32 %ring->cuEventSynchronize(ptr %lap->end)
  %over = icmp eq i32 %waited, 0
  br i1 %over, label %measure, label %exit
measure:
  %measured = call i32 %ring->cuEventElapsedTime(ptr %milliseconds.at, ptr %lap->start, ptr %lap->end)
  %known = icmp eq i32 %measured, 0
  br i1 %known, label %count, label %exit
count:
  %milliseconds = load float, ptr %milliseconds.at
  %wide = fpext float %milliseconds to double
  %scaled = fmul double %wide, 1.0e6
  %time = fptosi double %scaled to i64
  call void @add(ptr %lap->timer, i64 %time)
  br label %test
exit:
  %status = phi i32 [0, %test], [%waited, %oldest], [%measured, %measure]
  ret i32 %status
}

; A full ring waits only for its oldest lap, so the device still has all the others to work on.
define i32 @begin_lap(ptr %ring) {
entry:
  %all.but.one = sub i64 $LAPS, 1
  %read = call i32 @read_laps(ptr %ring, i64 %all.but.one)
  %room = icmp eq i32 %read, 0
  br i1 %room, label %record, label %failed
record:
  %lap = call ptr @lap(ptr %ring, i64 %ring->ended)
  %recorded = call i32 %ring->cuEventRecord(ptr %lap->start, ptr %ring->stream)
  ret i32 %recorded
failed:
  ret i32 %read
}

define i32 @end_lap(ptr %ring, ptr %timer) {
  %lap = call ptr @lap(ptr %ring, i64 %ring->ended)
  %lap->timer = %timer
  %status = call i32 %ring->cuEventRecord(ptr %lap->end, ptr %ring->stream)
  %recorded = icmp eq i32 %status, 0
  %step = zext i1 %recorded to i64
  %ring->ended = add i64 %ring->ended, %step
  ret i32 %status
}

; `cuLaunchKernel` as a lap. It gets the kernel's timer in place of the kernel, and the ring in place of the stream.
define i32 @timed_launch(ptr %timer, i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by, i32 %bz, i32 %shared,
                         ptr %ring, ptr %arguments, ptr %extra) {
entry:
  %begun = call i32 @begin_lap(ptr %ring)
  %running = icmp eq i32 %begun, 0
  br i1 %running, label %launch, label %exit
launch:
  %launched = call i32 %ring->cuLaunchKernel(ptr %timer->kernel, i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by, i32 %bz,
                                             i32 %shared, ptr %ring->stream, ptr %arguments, ptr %extra)
  %queued = icmp eq i32 %launched, 0
  br i1 %queued, label %end, label %exit
end:
  %ended = call i32 @end_lap(ptr %ring, ptr %timer)
  br label %exit
exit:
  %status = phi i32 [%begun, %entry], [%launched, %launch], [%ended, %end]
  ret i32 %status
}

; End the lap of a copy that has been queued.
define i32 @end_copy(ptr %ring, i64 %direction, i64 %size) {
  %timer = %ring->copies[%direction]
  atomicrmw add ptr &%timer->bytes, i64 %size monotonic
  %status = call i32 @end_lap(ptr %ring, ptr %timer)
  ret i32 %status
}

define internal i32 @timed_copy(ptr %copy, i64 %direction, i64 %target, i64 %source, i64 %size, ptr %ring) {
entry:
  %begun = call i32 @begin_lap(ptr %ring)
  %running = icmp eq i32 %begun, 0
  br i1 %running, label %queue, label %exit
queue:
  %copied = call i32 %copy(i64 %target, i64 %source, i64 %size, ptr %ring->stream)
  %queued = icmp eq i32 %copied, 0
  br i1 %queued, label %end, label %exit
end:
  %ended = call i32 @end_copy(ptr %ring, i64 %direction, i64 %size)
  br label %exit
exit:
  %status = phi i32 [%begun, %entry], [%copied, %queue], [%ended, %end]
  ret i32 %status
}

; The next five are `Ring.FORWARDED`. Each gets the ring in place of the stream.
define i32 @timed_cuMemcpyHtoDAsync(i64 %target, i64 %source, i64 %size, ptr %ring) {
  %status = call i32 @timed_copy(ptr %ring->cuMemcpyHtoDAsync, i64 $IN, i64 %target, i64 %source, i64 %size, ptr %ring)
  ret i32 %status
}

define i32 @timed_cuMemcpyDtoHAsync(i64 %target, i64 %source, i64 %size, ptr %ring) {
  %status = call i32 @timed_copy(ptr %ring->cuMemcpyDtoHAsync, i64 $OUT, i64 %target, i64 %source, i64 %size, ptr %ring)
  ret i32 %status
}

define i32 @timed_cuMemcpyDtoDAsync(i64 %target, i64 %source, i64 %size, ptr %ring) {
  %status = call i32 @timed_copy(
    ptr %ring->cuMemcpyDtoDAsync, i64 $WITHIN, i64 %target, i64 %source, i64 %size, ptr %ring)
  ret i32 %status
}

define i32 @timed_cuMemsetD8Async(i64 %target, i8 zeroext %value, i64 %size, ptr %ring) {
  %status = call i32 %ring->cuMemsetD8Async(i64 %target, i8 zeroext %value, i64 %size, ptr %ring->stream)
  ret i32 %status
}

define i32 @timed_cuStreamSynchronize(ptr %ring) {
entry:
  %waited = call i32 %ring->cuStreamSynchronize(ptr %ring->stream)
  %over = icmp eq i32 %waited, 0
  br i1 %over, label %read, label %failed
read:
  %status = call i32 @read_laps(ptr %ring, i64 0)
  ret i32 %status
failed:
  ret i32 %waited
}

; In place of `cuGraphCreate`, so that every batch is launched kernel by kernel.
define i32 @refuse_graph(ptr %graph, i32 %flags) {
  ret i32 1
}

; The emulator is synchronous, so its event is just a word that holds the time.
define i32 @record_word(ptr %event, ptr %stream) {
  %now = call i64 @now()
  store i64 %now, ptr %event
  ret i32 0
}

define i32 @wait_for_word(ptr %event) {
  ret i32 0
}

define i32 @between_words(ptr %milliseconds.at, ptr %start.at, ptr %end.at) {
  %start = load i64, ptr %start.at
  %end = load i64, ptr %end.at
  %time = sub i64 %end, %start
  %real = sitofp i64 %time to float
  %milliseconds = fmul float %real, 0x3EB0C6F7A0000000 ; 1e-6
  store float %milliseconds, ptr %milliseconds.at
  ret i32 0
}
