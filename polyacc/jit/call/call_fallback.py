"""A base class that sends the calls which numba's dispatcher refuses on to Python, at no cost to the others.

In native code, since a `__call__` in Python would make a tiny call half as slow again:

    def __call__(self, *args, **kwargs):
        if any(type(arg) is expected for arg in args):   # to be refused takes numba five times as long as a call
            if (result := self._call_fallback(args, kwargs)) is not NotImplemented: return result
        try: return super().__call__(*args, **kwargs)
        except TypeError:
            if (result := self._call_fallback(args, kwargs)) is NotImplemented: raise
            return result
"""

import ctypes
from typing import Any

from numba import _dispatcher

from ...codegen.native import host_object
from ...runtime.program import ObjectCode, keep_for_ever

EXPECTED = ctypes.c_void_p()
"""The `id` of the class of array that numba has refused last. It is only ever compared."""
_CALL = 50
"""`Py_tp_call`."""
_BASE_TYPE = 1 << 10
_TEXT = """
declare i32 @PyErr_ExceptionMatches(ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare ptr @PyObject_CallMethodObjArgs(ptr, ptr, ...)
declare void @Py_DecRef(ptr)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)

define ptr @call(ptr %self, ptr %args, ptr %kwargs) {{
entry:
  %type.at = alloca ptr
  %value.at = alloca ptr
  %traceback.at = alloca ptr
  %expected = load ptr, ptr {expected}
  %unexpected = icmp eq ptr %expected, null
  br i1 %unexpected, label %numba, label %count
count:
  %size = call i64 @PyTuple_Size(ptr %args)
  br label %test
test:
  %k = phi i64 [ 0, %count ], [ %next, %compare ]
  %more = icmp slt i64 %k, %size
  br i1 %more, label %compare, label %numba
compare:
  %next = add i64 %k, 1
  %arg = call ptr @PyTuple_GetItem(ptr %args, i64 %k)
  %class.at = getelementptr i8, ptr %arg, i64 {type_offset}
  %class = load ptr, ptr %class.at
  %foreign = icmp eq ptr %class, %expected
  br i1 %foreign, label %ask, label %test
numba:
  %usual = call ptr {inherited}(ptr %self, ptr %args, ptr %kwargs)
  %raised = icmp eq ptr %usual, null
  br i1 %raised, label %look, label %as.it.is
as.it.is:
  ret ptr %usual
look:
  %matches = call i32 @PyErr_ExceptionMatches(ptr {type_error})
  %other = icmp eq i32 %matches, 0
  br i1 %other, label %as.it.is, label %ask
ask:
  call void @PyErr_Fetch(ptr %type.at, ptr %value.at, ptr %traceback.at)
  %type = load ptr, ptr %type.at
  %value = load ptr, ptr %value.at
  %traceback = load ptr, ptr %traceback.at
  ; Without keywords, `kwargs` is null and ends the arguments.
  %result = call ptr (ptr, ptr, ...) @PyObject_CallMethodObjArgs(
    ptr %self, ptr {method}, ptr %args, ptr %kwargs, ptr null)
  %is.usual = icmp eq ptr %result, {not_implemented}
  br i1 %is.usual, label %declined, label %done
declined:
  call void @Py_DecRef(ptr %result)
  %untried = icmp eq ptr %type, null
  br i1 %untried, label %numba, label %raise
raise:
  call void @PyErr_Restore(ptr %type, ptr %value, ptr %traceback)
  ret ptr null
done:
  call void @Py_DecRef(ptr %type)
  call void @Py_DecRef(ptr %value)
  call void @Py_DecRef(ptr %traceback)
  ret ptr %result
}}
"""


class _Slot(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("function", ctypes.c_void_p))


class _Spec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("size", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    )


def _made() -> Any:
    slot_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_Spec), ctypes.py_object)
    base, method = _dispatcher.Dispatcher, "_call_fallback"
    addresses = {
        "inherited": slot_of(base, _CALL),
        "type_error": id(TypeError),
        "method": id(method),
        "expected": ctypes.addressof(EXPECTED),
        "not_implemented": id(NotImplemented),
    }
    pointers = {name: f"inttoptr (i64 {address} to ptr)" for name, address in addresses.items()}
    text = _TEXT.format(type_offset=object.__basicsize__ - 8, **pointers)
    slots = (_Slot * 2)(_Slot(_CALL, ObjectCode(host_object(text, 0)).address("call")))
    spec = _Spec(f"{__name__}.CallFallback".encode(), 0, 0, _BASE_TYPE, slots)
    keep_for_ever((spec, method, EXPECTED))
    return make(("PyType_FromSpecWithBases", ctypes.pythonapi))(spec, (base,))


CallFallback: Any = _made()
