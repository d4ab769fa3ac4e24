; The meter of `meter.py`. This file goes on from `events.ll`.

@key = global i64 0
@total = global %Account zeroinitializer

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)

; Once, before any other function of this file. Gives the account of all threads together.
define ptr @start_meters() {
  call i32 @pthread_key_create(ptr @key, ptr @free)
  ret ptr @total
}

; This thread's.
define ptr @own_meter() {
entry:
  %key = load i64, ptr @key
  %found = call ptr @pthread_getspecific(i64 %key)
  %first = icmp eq ptr %found, null
  br i1 %first, label %make, label %known
known:
  ret ptr %found
make:
  %made = call ptr @calloc(i64 1, i64 $METER_BYTES)
  call i32 @pthread_setspecific(i64 %key, ptr %made)
  ret ptr %made
}

; Give the time since the last change, and so many finished `calls`, to the thread's account. That is then `next`.
; The result is the account that it was.
define ptr @charge(ptr %next, i64 %calls) {
entry:
  %meter = call ptr @own_meter()
  %now = call i64 @now()
  %account = %meter->account
  %time = sub i64 %now, %meter->since
  %meter->since = %now
  %meter->account = %next
  %idle = icmp eq ptr %account, null
  br i1 %idle, label %exit, label %busy
busy:
  %meter->nanoseconds = add i64 %meter->nanoseconds, %time
  %counts = icmp eq i64 %meter->is_muted, 0
  br i1 %counts, label %add, label %exit
add:
  atomicrmw add ptr &%account->nanoseconds, i64 %time monotonic
  atomicrmw add ptr &%account->calls, i64 %calls monotonic
  br label %exit
exit:
  ret ptr %account
}

; Add to one of the `counts` of the thread's account, and to that of the total.
define void @count(i64 %what, i64 %amount) {
entry:
  %meter = call ptr @own_meter()
  %counts = icmp eq i64 %meter->is_muted, 0
  br i1 %counts, label %all, label %exit
all:
  atomicrmw add ptr &@total->counts[%what], i64 %amount monotonic
  %account = %meter->account
  %idle = icmp eq ptr %account, null
  br i1 %idle, label %exit, label %own
own:
  atomicrmw add ptr &%account->counts[%what], i64 %amount monotonic
  br label %exit
exit:
  ret void
}
