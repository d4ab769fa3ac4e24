; Launches in batches, of which those that recur become CUDA graphs. The state belongs to `runtime/graphs.py`.
;
; A launch is written on a tape. A full batch is looked up by its bytes, so a graph is only ever replayed in
; place of the very same launches. Graphs are made from explicit nodes: a capture can be spoilt by, and can fail,
; the calls of other threads.

; The driver's functions: 0 launch  1 create  2 add node  3 instantiate  4 destroy  5 replay  6 discard  7 wait
;                8 stream  9 the function that failed  10 launches on the tape  11 its bytes
;                12 launches since a batch last ended with an iteration  13 nodes replayed since the last wait
%Batcher = type { ptr, ptr, ptr, ptr, ptr, ptr, ptr, ptr, ptr, i64, i64, i64, i64, i64, [1024 x %Batch], [0 x i8] }
;              0 hash  1 score  2 executable graph  3 a copy of the tape  4 its bytes
%Batch = type { i64, i64, ptr, ptr, i64 }
; 0 its bytes  1 CUDA_KERNEL_NODE_PARAMS  2 a pointer to each argument, and then their values
%Launch = type { i64, %Node, [0 x i64] }
;             0 kernel  1-3 grid  4-6 block  7 shared bytes  8 arguments
%Node = type { ptr, i32, i32, i32, i32, i32, i32, i32, ptr, ptr, ptr, ptr }

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

define internal ptr @graphs.word(ptr %batcher, i64 %field) alwaysinline {
  %at = getelementptr ptr, ptr %batcher, i64 %field
  %word = load ptr, ptr %at
  ret ptr %word
}

; Add to a counter, and return the sum.
define internal i64 @graphs.count(ptr %batcher, i64 %field, i64 %more) alwaysinline {
  %at = getelementptr i64, ptr %batcher, i64 %field
  %old = load i64, ptr %at
  %new = add i64 %old, %more
  store i64 %new, ptr %at
  ret i64 %new
}

define internal void @graphs.set(ptr %batcher, i64 %field, i64 %value) alwaysinline {
  %at = getelementptr i64, ptr %batcher, i64 %field
  store i64 %value, ptr %at
  ret void
}

define internal ptr @graphs.tape(ptr %batcher, i64 %offset) alwaysinline {
  %at = getelementptr %Batcher, ptr %batcher, i32 0, i32 15, i64 %offset
  ret ptr %at
}

; An interrupted loop may have left launches on the tape.
define internal void @graphs.begin(ptr %batcher) {
  call void @graphs.set(ptr %batcher, i64 10, i64 0)
  call void @graphs.set(ptr %batcher, i64 11, i64 0)
  call void @graphs.set(ptr %batcher, i64 12, i64 0)
  ret void
}

; Write a launch on the tape. A batch ends at 64 launches or 64 KiB, wherever in an iteration that is.
define internal i32 @graphs.launch(ptr %batcher, ptr %kernel, i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by, i32 %bz,
                                   i32 %shared, ptr %arguments, i64 %count) noinline {
entry:
  %more = mul i64 %count, 16
  %bytes = add i64 %more, 80
  %used = call i64 @graphs.count(ptr %batcher, i64 11, i64 %bytes)
  %offset = sub i64 %used, %bytes
  %launch = call ptr @graphs.tape(ptr %batcher, i64 %offset)
  call void @llvm.memset.p0.i64(ptr %launch, i8 0, i64 80, i1 false)
  store i64 %bytes, ptr %launch
  %pointers = getelementptr %Launch, ptr %launch, i32 0, i32 2
  %values = getelementptr i64, ptr %pointers, i64 %count
  %n0 = insertvalue %Node zeroinitializer, ptr %kernel, 0
  %n1 = insertvalue %Node %n0, i32 %gx, 1
  %n2 = insertvalue %Node %n1, i32 %gy, 2
  %n3 = insertvalue %Node %n2, i32 %gz, 3
  %n4 = insertvalue %Node %n3, i32 %bx, 4
  %n5 = insertvalue %Node %n4, i32 %by, 5
  %n6 = insertvalue %Node %n5, i32 %bz, 6
  %n7 = insertvalue %Node %n6, i32 %shared, 7
  %node = insertvalue %Node %n7, ptr %pointers, 8
  %node.at = getelementptr %Launch, ptr %launch, i32 0, i32 1
  store %Node %node, ptr %node.at
  br label %test
test:
  %k = phi i64 [0, %entry], [%k.next, %copy]
  %left = icmp slt i64 %k, %count
  br i1 %left, label %copy, label %written
copy:
  %argument = call ptr @graphs.word(ptr %arguments, i64 %k)
  %value = load i64, ptr %argument
  %value.at = getelementptr i64, ptr %values, i64 %k
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %k
  store i64 %value, ptr %value.at
  store ptr %value.at, ptr %pointer.at
  %k.next = add i64 %k, 1
  br label %test
written:
  call i64 @graphs.count(ptr %batcher, i64 12, i64 1)
  %launches = call i64 @graphs.count(ptr %batcher, i64 10, i64 1)
  %many = icmp sge i64 %launches, 64
  %long = icmp sge i64 %used, 65536
  %full = or i1 %many, %long
  br i1 %full, label %flush, label %exit
flush:
  %status = call i32 @graphs.flush(ptr %batcher)
  ret i32 %status
exit:
  ret i32 0
}

; A batch also ends with the first iteration that completes 32 launches, so that like iterations make like batches.
define internal i32 @graphs.next(ptr %batcher) noinline {
  %launches = call i64 @graphs.count(ptr %batcher, i64 12, i64 0)
  %enough = icmp sge i64 %launches, 32
  br i1 %enough, label %flush, label %exit
flush:
  call void @graphs.set(ptr %batcher, i64 12, i64 0)
  %status = call i32 @graphs.flush(ptr %batcher)
  ret i32 %status
exit:
  ret i32 0
}

; Hand the tape to the GPU. A graph of fewer than 4 launches would save nothing.
define internal i32 @graphs.flush(ptr %batcher) noinline {
entry:
  %launches = call i64 @graphs.count(ptr %batcher, i64 10, i64 0)
  %used = call i64 @graphs.count(ptr %batcher, i64 11, i64 0)
  call void @graphs.set(ptr %batcher, i64 10, i64 0)
  call void @graphs.set(ptr %batcher, i64 11, i64 0)
  %few = icmp slt i64 %launches, 4
  br i1 %few, label %plain, label %look
look:
  %graph = call ptr @graphs.find(ptr %batcher, i64 %used)
  %none = icmp eq ptr %graph, null
  br i1 %none, label %plain, label %replay
plain:
  %launched = call i32 @graphs.play(ptr %batcher, i64 %used)
  ret i32 %launched
replay:
  %replayed = call i32 @graphs.replay(ptr %batcher, ptr %graph, i64 %launches)
  ret i32 %replayed
}

define internal i32 @graphs.play(ptr %batcher, i64 %used) {
entry:
  %cuLaunchKernel = call ptr @graphs.word(ptr %batcher, i64 0)
  %stream = call ptr @graphs.word(ptr %batcher, i64 8)
  br label %test
test:
  %offset = phi i64 [0, %entry], [%offset.next, %launch]
  %status = phi i32 [0, %entry], [%status.next, %launch]
  %left = icmp slt i64 %offset, %used
  %well = icmp eq i32 %status, 0
  %again = and i1 %left, %well
  br i1 %again, label %launch, label %exit
launch:
  %at = call ptr @graphs.tape(ptr %batcher, i64 %offset)
  %bytes = load i64, ptr %at
  %node.at = getelementptr %Launch, ptr %at, i32 0, i32 1
  %node = load %Node, ptr %node.at
  %kernel = extractvalue %Node %node, 0
  %gx = extractvalue %Node %node, 1
  %gy = extractvalue %Node %node, 2
  %gz = extractvalue %Node %node, 3
  %bx = extractvalue %Node %node, 4
  %by = extractvalue %Node %node, 5
  %bz = extractvalue %Node %node, 6
  %shared = extractvalue %Node %node, 7
  %arguments = extractvalue %Node %node, 8
  %status.next = call i32 %cuLaunchKernel(ptr %kernel, i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by, i32 %bz,
                                          i32 %shared, ptr %stream, ptr %arguments, ptr null)
  %offset.next = add i64 %offset, %bytes
  br label %test
exit:
  ret i32 %status
}

; The driver's queue holds about 1,024 entries. Waiting after as many nodes keeps Ctrl-C as prompt as with launches.
define internal i32 @graphs.replay(ptr %batcher, ptr %graph, i64 %launches) {
entry:
  %stream = call ptr @graphs.word(ptr %batcher, i64 8)
  %queued = call i64 @graphs.count(ptr %batcher, i64 13, i64 %launches)
  %deep = icmp sgt i64 %queued, 1024
  br i1 %deep, label %wait, label %replay
wait:
  call void @graphs.set(ptr %batcher, i64 13, i64 %launches)
  %cuStreamSynchronize = call ptr @graphs.word(ptr %batcher, i64 7)
  %waited = call i32 %cuStreamSynchronize(ptr %stream)
  %idle = icmp eq i32 %waited, 0
  br i1 %idle, label %replay, label %failed
replay:
  %cuGraphLaunch = call ptr @graphs.word(ptr %batcher, i64 5)
  %replayed = call i32 %cuGraphLaunch(ptr %graph, ptr %stream)
  %well = icmp eq i32 %replayed, 0
  br i1 %well, label %exit, label %failed
failed:
  %status = phi i32 [%waited, %wait], [%replayed, %replay]
  %function = phi i64 [7, %wait], [5, %replay]
  call void @graphs.set(ptr %batcher, i64 9, i64 %function)
  ret i32 %status
exit:
  ret i32 0
}

define internal i64 @graphs.hash(ptr %batcher, i64 %used) {
entry:
  br label %mix
mix:
  %offset = phi i64 [0, %entry], [%offset.next, %mix]
  %before = phi i64 [0, %entry], [%hash, %mix]
  %at = call ptr @graphs.tape(ptr %batcher, i64 %offset)
  %word = load i64, ptr %at
  %high = lshr i64 %before, 32
  %folded = xor i64 %before, %high
  %sum = add i64 %folded, %word
  %hash = mul i64 %sum, u0x9E3779B97F4A7C15
  %offset.next = add i64 %offset, 8
  %left = icmp slt i64 %offset.next, %used
  br i1 %left, label %mix, label %exit
exit:
  ret i64 %hash
}

; The graph for the tape, or null. A batch scores a point each time it comes, up to 3, and becomes a graph there:
; making a node costs several launches. It loses a point to each rival for its place, and the place at 0.
define internal ptr @graphs.find(ptr %batcher, i64 %used) {
entry:
  %hash = call i64 @graphs.hash(ptr %batcher, i64 %used)
  %place = lshr i64 %hash, 54
  %batch = getelementptr %Batcher, ptr %batcher, i32 0, i32 14, i64 %place
  %holder = call i64 @graphs.count(ptr %batch, i64 0, i64 0)
  %score = call i64 @graphs.count(ptr %batch, i64 1, i64 0)
  %known = icmp eq i64 %holder, %hash
  br i1 %known, label %again, label %rival
rival:
  %held = icmp sgt i64 %score, 0
  br i1 %held, label %weaken, label %replace
weaken:
  call i64 @graphs.count(ptr %batch, i64 1, i64 -1)
  ret ptr null
replace:
  call void @graphs.forget(ptr %batcher, ptr %batch)
  call void @graphs.set(ptr %batch, i64 0, i64 %hash)
  call void @graphs.set(ptr %batch, i64 1, i64 1)
  ret ptr null
again:
  %below = icmp slt i64 %score, 3
  %point = zext i1 %below to i64
  %raised = call i64 @graphs.count(ptr %batch, i64 1, i64 %point)
  %graph = call ptr @graphs.word(ptr %batch, i64 2)
  %exists = icmp ne ptr %graph, null
  br i1 %exists, label %measure, label %absent
absent:
  %ripe = icmp eq i64 %raised, 3
  br i1 %ripe, label %make, label %none
make:
  %made = call ptr @graphs.keep(ptr %batcher, ptr %batch, i64 %used)
  ret ptr %made
measure:
  %bytes = call i64 @graphs.count(ptr %batch, i64 4, i64 0)
  %as.long = icmp eq i64 %bytes, %used
  br i1 %as.long, label %compare, label %none
compare:
  %tape = call ptr @graphs.tape(ptr %batcher, i64 0)
  %copy = call ptr @graphs.word(ptr %batch, i64 3)
  %order = call i32 @memcmp(ptr %tape, ptr %copy, i64 %used)
  %same = icmp eq i32 %order, 0
  %found = select i1 %same, ptr %graph, ptr null
  ret ptr %found
none:
  ret ptr null
}

; Make the tape's graph and keep it in `batch`. After a failure, the batch has to come 64 times before the next try.
define internal ptr @graphs.keep(ptr %batcher, ptr %batch, i64 %used) {
entry:
  %copy = call ptr @malloc(i64 %used)
  %room = icmp ne ptr %copy, null
  br i1 %room, label %make, label %failed
make:
  %graph = call ptr @graphs.make(ptr %batcher, i64 %used)
  %made = icmp ne ptr %graph, null
  br i1 %made, label %keep, label %failed
keep:
  %tape = call ptr @graphs.tape(ptr %batcher, i64 0)
  call void @llvm.memcpy.p0.p0.i64(ptr %copy, ptr %tape, i64 %used, i1 false)
  %graph.at = getelementptr %Batch, ptr %batch, i32 0, i32 2
  %copy.at = getelementptr %Batch, ptr %batch, i32 0, i32 3
  store ptr %graph, ptr %graph.at
  store ptr %copy, ptr %copy.at
  call void @graphs.set(ptr %batch, i64 4, i64 %used)
  ret ptr %graph
failed:
  call void @free(ptr %copy)
  call void @graphs.set(ptr %batch, i64 1, i64 -61)
  ret ptr null
}

; The driver puts off destroying a graph that is still running.
define internal void @graphs.forget(ptr %batcher, ptr %batch) {
  %graph = call ptr @graphs.word(ptr %batch, i64 2)
  %exists = icmp ne ptr %graph, null
  br i1 %exists, label %discard, label %exit
discard:
  %cuGraphExecDestroy = call ptr @graphs.word(ptr %batcher, i64 6)
  call i32 %cuGraphExecDestroy(ptr %graph)
  %copy = call ptr @graphs.word(ptr %batch, i64 3)
  call void @free(ptr %copy)
  call void @llvm.memset.p0.i64(ptr %batch, i8 0, i64 40, i1 false)
  br label %exit
exit:
  ret void
}

; An executable graph in which each launch on the tape follows the one before, or null.
define internal ptr @graphs.make(ptr %batcher, i64 %used) {
entry:
  %graph.at = alloca ptr
  %node.at = alloca ptr
  %last.at = alloca ptr
  %result.at = alloca ptr
  %cuGraphCreate = call ptr @graphs.word(ptr %batcher, i64 1)
  %cuGraphAddKernelNode = call ptr @graphs.word(ptr %batcher, i64 2)
  %cuGraphInstantiateWithFlags = call ptr @graphs.word(ptr %batcher, i64 3)
  %cuGraphDestroy = call ptr @graphs.word(ptr %batcher, i64 4)
  %created = call i32 %cuGraphCreate(ptr %graph.at, i32 0)
  %graph = load ptr, ptr %graph.at
  %exists = icmp eq i32 %created, 0
  br i1 %exists, label %add, label %none
add:
  %offset = phi i64 [0, %entry], [%offset.next, %advance]
  %after = phi ptr [null, %entry], [%last.at, %advance]
  %edges = phi i64 [0, %entry], [1, %advance]
  %at = call ptr @graphs.tape(ptr %batcher, i64 %offset)
  %parameters = getelementptr %Launch, ptr %at, i32 0, i32 1
  %added = call i32 %cuGraphAddKernelNode(ptr %node.at, ptr %graph, ptr %after, i64 %edges, ptr %parameters)
  %well = icmp eq i32 %added, 0
  br i1 %well, label %advance, label %destroy
advance:
  %node = load ptr, ptr %node.at
  store ptr %node, ptr %last.at
  %bytes = load i64, ptr %at
  %offset.next = add i64 %offset, %bytes
  %left = icmp slt i64 %offset.next, %used
  br i1 %left, label %add, label %instantiate
instantiate:
  %instantiated = call i32 %cuGraphInstantiateWithFlags(ptr %result.at, ptr %graph, i64 0)
  %ready = icmp eq i32 %instantiated, 0
  %executable = load ptr, ptr %result.at
  %made = select i1 %ready, ptr %executable, ptr null
  br label %destroy
destroy:
  %result = phi ptr [null, %add], [%made, %instantiate]
  call i32 %cuGraphDestroy(ptr %graph)
  ret ptr %result
none:
  ret ptr null
}
