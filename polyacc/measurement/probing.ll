; What `probing.py` changes in a process that it has forked.

@allocator = global %_Allocator zeroinitializer
@usual = global ptr null
@byte = global i8 0

declare void @PyMem_GetAllocator(i32, ptr)
declare void @PyMem_SetAllocator(i32, ptr)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.set.rounding(i32)

define internal ptr @filled(ptr %context, i64 %size) {
entry:
  %usual = load ptr, ptr @usual
  %memory = call ptr %usual(ptr %context, i64 %size)
  %failed = icmp eq ptr %memory, null
  br i1 %failed, label %exit, label %fill
fill:
  %byte = load i8, ptr @byte
  call void @llvm.memset.p0.i64(ptr %memory, i8 %byte, i64 %size, i1 false)
  br label %exit
exit:
  ret ptr %memory
}

; numba gets its arrays from Python's raw allocator, whose domain is 0.
define void @fill_new_memory() {
  call void @PyMem_GetAllocator(i32 0, ptr @allocator)
  store ptr @allocator->malloc, ptr @usual
  @allocator->malloc = @filled
  call void @PyMem_SetAllocator(i32 0, ptr @allocator)
  ret void
}

define void @disturb(i32 %rounding, i8 %byte) strictfp {
  store i8 %byte, ptr @byte
  call void @llvm.set.rounding(i32 %rounding) strictfp
  ret void
}
