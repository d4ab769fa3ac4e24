; Launches in batches, of which those that recur become CUDA graphs. The structures are in `abi/batcher.py`, and
; `abi/layouts.py` explains the notation.
;
; A launch is recorded on a tape. A full batch is looked up by its bytes, so a graph is only ever replayed in
; place of the very same launches. Graphs are made from explicit nodes, not by stream capture, because a capture and
; the driver calls of other threads can make each other fail.

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

; An interrupted loop may have left launches on the tape.
define internal void @graphs.begin(ptr %batcher) {
  %batcher->launches = 0
  %batcher->used = 0
  %batcher->pending = 0
  ret void
}

; Record a launch. A batch ends at 64 launches or `BATCH_BYTES`, even in the middle of an iteration.
define internal i32 @graphs.launch(ptr %batcher, ptr %kernel, i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by, i32 %bz,
                                   i32 %shared, ptr %arguments, i64 %count) noinline {
entry:
  %more = mul i64 %count, 16
  %bytes = add i64 %more, $LAUNCH_BYTES
  %offset = %batcher->used
  %used = add i64 %offset, %bytes
  %batcher->used = %used
  %launch = &%batcher->tape[%offset]
  call void @llvm.memset.p0.i64(ptr %launch, i8 0, i64 $LAUNCH_BYTES, i1 false)
  %launch->bytes = %bytes
  %pointers = &%launch->pointers
  %values = getelementptr i64, ptr %pointers, i64 %count
  %launch->func = %kernel
  %launch->gridDimX = %gx
  %launch->gridDimY = %gy
  %launch->gridDimZ = %gz
  %launch->blockDimX = %bx
  %launch->blockDimY = %by
  %launch->blockDimZ = %bz
  %launch->sharedMemBytes = %shared
  %launch->kernelParams = %pointers
  br label %test
test:
  %k = phi i64 [0, %entry], [%k.next, %copy]
  %left = icmp slt i64 %k, %count
  br i1 %left, label %copy, label %written
copy:
  %argument.at = getelementptr ptr, ptr %arguments, i64 %k
  %argument = load ptr, ptr %argument.at
  %value = load i64, ptr %argument
  %value.at = getelementptr i64, ptr %values, i64 %k
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %k
  store i64 %value, ptr %value.at
  store ptr %value.at, ptr %pointer.at
  %k.next = add i64 %k, 1
  br label %test
written:
  %batcher->pending = add i64 %batcher->pending, 1
  %batcher->launches = add i64 %batcher->launches, 1
  %many = icmp sge i64 %batcher->launches, 64
  %long = icmp sge i64 %used, $BATCH_BYTES
  %full = or i1 %many, %long
  br i1 %full, label %flush, label %exit
flush:
  %status = call i32 @graphs.flush(ptr %batcher)
  ret i32 %status
exit:
  ret i32 0
}

; Called after each iteration. A batch ends here once it has 32 launches, so that equal iterations give equal batches.
define internal i32 @graphs.next(ptr %batcher) noinline {
  %enough = icmp sge i64 %batcher->pending, 32
  br i1 %enough, label %flush, label %exit
flush:
  %batcher->pending = 0
  %status = call i32 @graphs.flush(ptr %batcher)
  ret i32 %status
exit:
  ret i32 0
}

; Hand the tape to the GPU. A graph of fewer than 4 launches would save nothing.
define internal i32 @graphs.flush(ptr %batcher) noinline {
entry:
  %launches = %batcher->launches
  %used = %batcher->used
  %batcher->launches = 0
  %batcher->used = 0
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

; Launch the tape kernel by kernel.
define internal i32 @graphs.play(ptr %batcher, i64 %used) {
entry:
  br label %test
test:
  %offset = phi i64 [0, %entry], [%offset.next, %play]
  %left = icmp slt i64 %offset, %used
  br i1 %left, label %play, label %exit
play:
  %launch = &%batcher->tape[%offset]
  %launched = call i32 %batcher->cuLaunchKernel(
      ptr %launch->func, i32 %launch->gridDimX, i32 %launch->gridDimY, i32 %launch->gridDimZ,
      i32 %launch->blockDimX, i32 %launch->blockDimY, i32 %launch->blockDimZ, i32 %launch->sharedMemBytes,
      ptr %batcher->stream, ptr %launch->kernelParams, ptr null)
  %offset.next = add i64 %offset, %launch->bytes
  %well = icmp eq i32 %launched, 0
  br i1 %well, label %test, label %exit
exit:
  %status = phi i32 [0, %test], [%launched, %play]
  ret i32 %status
}

; The driver's queue holds about 1,024 entries. Waiting after as many nodes keeps Ctrl-C as prompt as with launches.
define internal i32 @graphs.replay(ptr %batcher, ptr %graph, i64 %launches) {
entry:
  %batcher->queued = add i64 %batcher->queued, %launches
  %deep = icmp sgt i64 %batcher->queued, 1024
  br i1 %deep, label %wait, label %replay
wait:
  %batcher->queued = %launches
  %waited = call i32 %batcher->cuStreamSynchronize(ptr %batcher->stream)
  %idle = icmp eq i32 %waited, 0
  br i1 %idle, label %replay, label %failed
replay:
  %replayed = call i32 %batcher->cuGraphLaunch(ptr %graph, ptr %batcher->stream)
  %well = icmp eq i32 %replayed, 0
  br i1 %well, label %exit, label %failed
failed:
  %status = phi i32 [%waited, %wait], [%replayed, %replay]
  %function = phi i64 [$cuStreamSynchronize, %wait], [$cuGraphLaunch, %replay]
  %batcher->failed = %function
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
  %word = load i64, ptr &%batcher->tape[%offset]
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

; The graph for the tape, or null. Making a node costs several launches, so a batch becomes a graph only at a score
; of 3. Each hit raises its slot's score, up to 3. Each miss lowers it, and at 0 the new batch takes the slot.
define internal ptr @graphs.find(ptr %batcher, i64 %used) {
entry:
  %hash = call i64 @graphs.hash(ptr %batcher, i64 %used)
  %slot = lshr i64 %hash, $SLOT_SHIFT
  %batch = &%batcher->batches[%slot]
  %score = %batch->score
  %known = icmp eq i64 %batch->hash, %hash
  br i1 %known, label %hit, label %miss
miss:
  %held = icmp sgt i64 %score, 0
  br i1 %held, label %weaken, label %replace
weaken:
  %batch->score = sub i64 %score, 1
  ret ptr null
replace:
  call void @graphs.forget(ptr %batcher, ptr %batch)
  %batch->hash = %hash
  %batch->score = 1
  ret ptr null
hit:
  %below = icmp slt i64 %score, 3
  %point = zext i1 %below to i64
  %batch->score = add i64 %score, %point
  %graph = %batch->graph
  %exists = icmp ne ptr %graph, null
  br i1 %exists, label %measure, label %absent
absent:
  %hot = icmp eq i64 %batch->score, 3
  br i1 %hot, label %make, label %none
make:
  %made = call ptr @graphs.keep(ptr %batcher, ptr %batch, i64 %used)
  ret ptr %made
measure:
  %as.long = icmp eq i64 %batch->bytes, %used
  br i1 %as.long, label %compare, label %none
compare:
  %order = call i32 @memcmp(ptr &%batcher->tape, ptr %batch->copy, i64 %used)
  %same = icmp eq i32 %order, 0
  %found = select i1 %same, ptr %graph, ptr null
  ret ptr %found
none:
  ret ptr null
}

; Make the tape's graph and keep it in `batch`. After a failure, the next try is 64 hits later.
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
  call void @llvm.memcpy.p0.p0.i64(ptr %copy, ptr &%batcher->tape, i64 %used, i1 false)
  %batch->graph = %graph
  %batch->copy = %copy
  %batch->bytes = %used
  ret ptr %graph
failed:
  call void @free(ptr %copy)
  %batch->score = -61
  ret ptr null
}

; Empty a slot. The driver defers destroying a graph that is still running.
define internal void @graphs.forget(ptr %batcher, ptr %batch) {
  %graph = %batch->graph
  %exists = icmp ne ptr %graph, null
  br i1 %exists, label %discard, label %exit
discard:
  call i32 %batcher->cuGraphExecDestroy(ptr %graph)
  call void @free(ptr %batch->copy)
  store %Batch zeroinitializer, ptr %batch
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
  %created = call i32 %batcher->cuGraphCreate(ptr %graph.at, i32 0)
  %graph = load ptr, ptr %graph.at
  %exists = icmp eq i32 %created, 0
  br i1 %exists, label %add, label %none
add:
  %offset = phi i64 [0, %entry], [%offset.next, %advance]
  %after = phi ptr [null, %entry], [%last.at, %advance]
  %edges = phi i64 [0, %entry], [1, %advance]
  %launch = &%batcher->tape[%offset]
  %added = call i32 %batcher->cuGraphAddKernelNode(ptr %node.at, ptr %graph, ptr %after, i64 %edges, ptr %launch)
  %well = icmp eq i32 %added, 0
  br i1 %well, label %advance, label %destroy
advance:
  %node = load ptr, ptr %node.at
  store ptr %node, ptr %last.at
  %offset.next = add i64 %offset, %launch->bytes
  %left = icmp slt i64 %offset.next, %used
  br i1 %left, label %add, label %instantiate
instantiate:
  %instantiated = call i32 %batcher->cuGraphInstantiateWithFlags(ptr %result.at, ptr %graph, i64 0)
  %ready = icmp eq i32 %instantiated, 0
  %executable = load ptr, ptr %result.at
  %made = select i1 %ready, ptr %executable, ptr null
  br label %destroy
destroy:
  %result = phi ptr [null, %add], [%made, %instantiate]
  call i32 %batcher->cuGraphDestroy(ptr %graph)
  ret ptr %result
none:
  ret ptr null
}
