; The emulator's stand-ins for the functions of the CUDA driver that native code calls. All work is done at once.

declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; A kernel's handle is the address of its function.
define i32 @launch(
    ptr %kernel, i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by, i32 %bz, i32 %bytes, ptr %stream, ptr %arguments) {
  call void %kernel(i32 %gx, i32 %gy, i32 %gz, i32 %bx, i32 %by, i32 %bz, ptr %arguments)
  ret i32 0
}

define i32 @fill(ptr %target, i8 %value, i64 %size) {
  call void @llvm.memset.p0.i64(ptr %target, i8 %value, i64 %size, i1 false)
  ret i32 0
}

define i32 @copy(ptr %target, ptr %source, i64 %size) {
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %size, i1 false)
  ret i32 0
}

define i32 @succeed() {
  ret i32 0
}
