; Timing for profiles. The structures belong to `timers.py` and `events.py`.

;            0 the kernel  1 calls  2 nanoseconds  3 the least  4 the most  5 bytes
%Timer = type { ptr, i64, i64, i64, i64, i64 }
; The device's functions: 0 launch  1 record an event  2 wait for one  3 the time between two
;                  4 stream  5 laps ended  6 laps read  7 the ring
%Stopwatch = type { ptr, ptr, ptr, ptr, ptr, i64, i64, [128 x %Lap] }
;          the events at its start and its end, and its timer
%Lap = type { ptr, ptr, ptr }

declare i32 @clock_gettime(i32, ptr)

@clock = global i32 0

define i64 @now() {
  %time = alloca [2 x i64]
  %clock = load i32, ptr @clock
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %both = load [2 x i64], ptr %time
  %seconds = extractvalue [2 x i64] %both, 0
  %fraction = extractvalue [2 x i64] %both, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

define internal void @add(ptr %timer, i64 %time) {
  %calls = getelementptr %Timer, ptr %timer, i32 0, i32 1
  %total = getelementptr %Timer, ptr %timer, i32 0, i32 2
  %least = getelementptr %Timer, ptr %timer, i32 0, i32 3
  %most = getelementptr %Timer, ptr %timer, i32 0, i32 4
  atomicrmw min ptr %least, i64 %time monotonic
  atomicrmw max ptr %most, i64 %time monotonic
  atomicrmw add ptr %total, i64 %time monotonic
  atomicrmw add ptr %calls, i64 1 release
  ret void
}

define void @add_since(ptr %timer, i64 %start) {
  %now = call i64 @now()
  %time = sub i64 %now, %start
  call void @add(ptr %timer, i64 %time)
  ret void
}

define internal ptr @word(ptr %structure, i64 %field) {
  %at = getelementptr ptr, ptr %structure, i64 %field
  %word = load ptr, ptr %at
  ret ptr %word
}

define internal ptr @lap(ptr %stopwatch, i64 %number) {
  %place = and i64 %number, 127
  %lap = getelementptr %Stopwatch, ptr %stopwatch, i32 0, i32 7, i64 %place
  ret ptr %lap
}

; Wait for the oldest laps and add them to their timers, until at most `unread` are left.
define i32 @read_laps(ptr %stopwatch, i64 %unread) {
entry:
  %milliseconds.at = alloca float
  %wait = call ptr @word(ptr %stopwatch, i64 2)
  %between = call ptr @word(ptr %stopwatch, i64 3)
  %ended.at = getelementptr %Stopwatch, ptr %stopwatch, i32 0, i32 5
  %read.at = getelementptr %Stopwatch, ptr %stopwatch, i32 0, i32 6
  %ended = load i64, ptr %ended.at
  br label %test
test:
  %read = load i64, ptr %read.at
  %left = sub i64 %ended, %read
  %more = icmp sgt i64 %left, %unread
  br i1 %more, label %oldest, label %exit
oldest:
  %next = add i64 %read, 1
  store i64 %next, ptr %read.at
  %lap = call ptr @lap(ptr %stopwatch, i64 %read)
  %start = call ptr @word(ptr %lap, i64 0)
  %end = call ptr @word(ptr %lap, i64 1)
  %waited = call i32 %wait(ptr %end)
  %over = icmp eq i32 %waited, 0
  br i1 %over, label %measure, label %exit
measure:
  %measured = call i32 %between(ptr %milliseconds.at, ptr %start, ptr %end)
  %known = icmp eq i32 %measured, 0
  br i1 %known, label %count, label %exit
count:
  %milliseconds = load float, ptr %milliseconds.at
  %wide = fpext float %milliseconds to double
  %scaled = fmul double %wide, 1.0e6
  %time = fptosi double %scaled to i64
  %timer = call ptr @word(ptr %lap, i64 2)
  call void @add(ptr %timer, i64 %time)
  br label %test
exit:
  %status = phi i32 [0, %test], [%waited, %oldest], [%measured, %measure]
  ret i32 %status
}

; Record the event at one `side` of the current lap.
define internal i32 @mark(ptr %stopwatch, i64 %side, ptr %timer) {
  %record = call ptr @word(ptr %stopwatch, i64 1)
  %stream = call ptr @word(ptr %stopwatch, i64 4)
  %ended.at = getelementptr %Stopwatch, ptr %stopwatch, i32 0, i32 5
  %ended = load i64, ptr %ended.at
  %lap = call ptr @lap(ptr %stopwatch, i64 %ended)
  %timer.at = getelementptr %Lap, ptr %lap, i32 0, i32 2
  store ptr %timer, ptr %timer.at
  %event = call ptr @word(ptr %lap, i64 %side)
  %status = call i32 %record(ptr %event, ptr %stream)
  %well = icmp eq i32 %status, 0
  %step = select i1 %well, i64 %side, i64 0
  %next = add i64 %ended, %step
  store i64 %next, ptr %ended.at
  ret i32 %status
}

; A full ring waits only for its oldest lap, so the device still has all the others to work on.
define i32 @begin_lap(ptr %stopwatch, ptr %timer) {
  %read = call i32 @read_laps(ptr %stopwatch, i64 127)
  %room = icmp eq i32 %read, 0
  br i1 %room, label %mark, label %failed
mark:
  %marked = call i32 @mark(ptr %stopwatch, i64 0, ptr %timer)
  ret i32 %marked
failed:
  ret i32 %read
}

define i32 @end_lap(ptr %stopwatch, ptr %timer) {
  %marked = call i32 @mark(ptr %stopwatch, i64 1, ptr %timer)
  ret i32 %marked
}

; `cuLaunchKernel` as a lap. It gets the kernel's timer in place of the kernel, and the stopwatch in place of the stream.
define i32 @timed_launch(ptr %timer, i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by, i32 %bz, i32 %shared,
                         ptr %stopwatch, ptr %arguments, ptr %extra) {
entry:
  %begun = call i32 @begin_lap(ptr %stopwatch, ptr %timer)
  %running = icmp eq i32 %begun, 0
  br i1 %running, label %launch, label %exit
launch:
  %launcher = call ptr @word(ptr %stopwatch, i64 0)
  %stream = call ptr @word(ptr %stopwatch, i64 4)
  %kernel = load ptr, ptr %timer
  %launched = call i32 %launcher(ptr %kernel, i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by, i32 %bz, i32 %shared,
                                 ptr %stream, ptr %arguments, ptr %extra)
  %queued = icmp eq i32 %launched, 0
  br i1 %queued, label %end, label %exit
end:
  %ended = call i32 @end_lap(ptr %stopwatch, ptr %timer)
  br label %exit
exit:
  %status = phi i32 [%begun, %entry], [%launched, %launch], [%ended, %end]
  ret i32 %status
}

; In place of `cuGraphCreate`, so that every batch is launched kernel by kernel.
define i32 @refuse_graph(ptr %graph, i32 %flags) {
  ret i32 1
}

; The emulator works at once, so its event is a word that holds the time.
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
  %milliseconds = fmul float %real, 0x3EB0C6F7A0000000
  store float %milliseconds, ptr %milliseconds.at
  ret i32 0
}
