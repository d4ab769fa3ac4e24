; Assignments between arrays in host memory, shared among the threads of `cpu/pool.ll`. The structures are in
; `assignments.py`, and `abi/layouts.py` explains the notation.

declare i32 @memcmp(ptr, ptr, i64)

; A stretch of the innermost axis, element by element. Inlined with a constant size, the calls become loads and stores.
define internal void @elements(ptr %axis, ptr %target, ptr %source, ptr %baseline, i64 %count, i64 %size) alwaysinline {
entry:
  %always = icmp eq ptr %baseline, null
  %target.stride = %axis->target
  %source.stride = %axis->source
  %baseline.stride = %axis->baseline
  br label %element
element:
  %left = phi i64 [ %count, %entry ], [ %fewer, %next ]
  %to = phi ptr [ %target, %entry ], [ %to.next, %next ]
  %from = phi ptr [ %source, %entry ], [ %from.next, %next ]
  %old = phi ptr [ %baseline, %entry ], [ %old.next, %next ]
  br i1 %always, label %store, label %compare
compare:
  %order = call i32 @memcmp(ptr %from, ptr %old, i64 %size)
  %changed = icmp ne i32 %order, 0
  br i1 %changed, label %store, label %next
store:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %size, i1 false)
  br label %next
next:
  %to.next = getelementptr i8, ptr %to, i64 %target.stride
  %from.next = getelementptr i8, ptr %from, i64 %source.stride
  %old.next = getelementptr i8, ptr %old, i64 %baseline.stride
  %fewer = sub i64 %left, 1
  %more = icmp sgt i64 %fewer, 0
  br i1 %more, label %element, label %exit
exit:
  ret void
}

define internal void @stretch(ptr %axis, ptr %target, ptr %source, ptr %baseline, i64 %count, i64 %size) {
entry:
  %always = icmp eq ptr %baseline, null
  %target.packed = icmp eq i64 %axis->target, %size
  %source.packed = icmp eq i64 %axis->source, %size
  %packed = and i1 %target.packed, %source.packed
  %plain = and i1 %always, %packed
  br i1 %plain, label %bytes, label %singly
bytes:
  %length = mul i64 %count, %size
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %length, i1 false)
  ret void
singly:
  switch i64 %size, label %sixteen [ i64 1, label %one  i64 2, label %two  i64 4, label %four  i64 8, label %eight ]
one:
  call void @elements(ptr %axis, ptr %target, ptr %source, ptr %baseline, i64 %count, i64 1)
  ret void
two:
  call void @elements(ptr %axis, ptr %target, ptr %source, ptr %baseline, i64 %count, i64 2)
  ret void
four:
  call void @elements(ptr %axis, ptr %target, ptr %source, ptr %baseline, i64 %count, i64 4)
  ret void
eight:
  call void @elements(ptr %axis, ptr %target, ptr %source, ptr %baseline, i64 %count, i64 8)
  ret void
sixteen:
  call void @elements(ptr %axis, ptr %target, ptr %source, ptr %baseline, i64 %count, i64 16)
  ret void
}

; The elements from `first` up to `stop`, counted in C order.
define internal void @range(ptr %assignment, i64 %first, i64 %stop) {
entry:
  %innermost = &%assignment->axes
  %length = %innermost->extent
  br label %row
row:
  %position = phi i64 [ %first, %entry ], [ %after, %copy ]
  %target = %assignment->target
  %source = %assignment->source
  %baseline = %assignment->baseline
  br label %locate
locate:
  %axis = phi ptr [ %innermost, %row ], [ %outer, %locate ]
  %rest = phi i64 [ %position, %row ], [ %rows, %locate ]
  %to = phi ptr [ %target, %row ], [ %to.next, %locate ]
  %from = phi ptr [ %source, %row ], [ %from.next, %locate ]
  %old = phi ptr [ %baseline, %row ], [ %old.next, %locate ]
  %rows = udiv i64 %rest, %axis->extent
  %index = urem i64 %rest, %axis->extent
  %to.offset = mul i64 %index, %axis->target
  %from.offset = mul i64 %index, %axis->source
  %old.offset = mul i64 %index, %axis->baseline
  %to.next = getelementptr i8, ptr %to, i64 %to.offset
  %from.next = getelementptr i8, ptr %from, i64 %from.offset
  %old.next = getelementptr i8, ptr %old, i64 %old.offset
  %outer = getelementptr %Axis, ptr %axis, i64 1
  %found = icmp eq i64 %rows, 0
  br i1 %found, label %copy, label %locate
copy:
  %column = urem i64 %position, %length
  %in.row = sub i64 %length, %column
  %in.range = sub i64 %stop, %position
  %count = call i64 @llvm.smin.i64(i64 %in.row, i64 %in.range)
  call void @stretch(ptr %innermost, ptr %to.next, ptr %from.next, ptr %old.next, i64 %count, i64 %assignment->itemsize)
  %after = add i64 %position, %count
  %more = icmp slt i64 %after, %stop
  br i1 %more, label %row, label %exit
exit:
  ret void
}

; Every task but an assignment's last has `TASK_BYTES`. `owners` has the assignment of each.
define internal void @task(i64 %task, i64 %thread, ptr %owners) {
  %owner = getelementptr ptr, ptr %owners, i64 %task
  %assignment = load ptr, ptr %owner
  %share = udiv i64 $TASK_BYTES, %assignment->itemsize
  %number = sub i64 %task, %assignment->first_task
  %first = mul i64 %number, %share
  %end = add i64 %first, %share
  %stop = call i64 @llvm.smin.i64(i64 %end, i64 %assignment->elements)
  call void @range(ptr %assignment, i64 %first, i64 %stop)
  ret void
}

define void @assign(ptr %pool, ptr %owners, i64 %tasks, i64 %threads) {
  call void @pool.run(ptr %pool, ptr @task, ptr %owners, i64 %tasks, i64 %threads)
  ret void
}
