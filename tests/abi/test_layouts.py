"""Handwritten LLVM IR that names the fields of ctypes structures."""

import ctypes
from ctypes import Structure, c_double, c_int8, c_int32, c_int64, c_void_p

import pytest

from polyacc.abi import layouts
from polyacc.abi.batcher import KernelNode
from polyacc.codegen.native import host_object
from polyacc.runtime.program import ObjectCode


class Item(Structure):
    _fields_ = (("flag", c_int8), ("weight", c_double), ("count", c_int32))


class Header(Structure):
    _fields_ = (("tag", c_int32), ("callback", c_void_p))


class Table(Header):
    _fields_ = (("items", Item * 3), ("counts", c_int32 * 4), ("total", c_int64))


def run(body, table):
    text = f"define i64 @f(ptr %table) {{\n{body}\n}}"
    code = ObjectCode(host_object(layouts.expand(text, table=Table, item=Item, STEP=5), 0))
    return ctypes.CFUNCTYPE(c_int64, c_void_p)(code.address("f"))(ctypes.addressof(table))


def test_loads_and_stores_reach_padded_inherited_and_indexed_fields():
    table = Table(tag=7, counts=(1, 2, 3, 4), total=2)
    table.items[2].weight = 1.5
    body = """
  %index = %table->total
  %item = &%table->items[%index]
  %item->weight = fmul double %item->weight, 4.0
  %item->count = %table->tag
  %item->flag = -1
  ; A comment may say %anything->at_all.
  %table->counts[3] = add i32 %table->counts[%index], $STEP
  atomicrmw add ptr &%table->total, i64 $STEP monotonic
  ret i64 %table->total"""
    assert run(body, table) == 7
    assert [(item.flag, item.weight, item.count) for item in table.items] == [(0, 0, 0), (0, 0, 0), (-1, 6.0, 7)]
    assert (table.tag, list(table.counts)) == (7, [1, 2, 3, 8])


def test_a_call_through_a_field_may_go_on_in_the_next_line():
    callback = ctypes.CFUNCTYPE(c_int64, c_int32, c_int64)(lambda tag, total: 10 * tag + total)
    body = """
  %result = call i64 %table->callback(i32 %table->tag,
                                      i64 %table->total)
  ret i64 %result"""
    assert run(body, Table(4, ctypes.cast(callback, c_void_p), total=2)) == 42


def test_a_type_has_the_size_of_its_structure():
    table = Table(items=((1, 1, 1),) * 3)
    assert run("  store %Item zeroinitializer, ptr &%table->items[1]\n  ret i64 0", table) == 0
    assert [(item.flag, item.count) for item in table.items] == [(1, 1), (0, 0), (1, 1)]


def test_a_field_in_words():
    assert [layouts.word(Table, field) for field in ("tag", "callback", "total")] == [0, 1, 13]


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("%x = %table->totl", AttributeError, "totl"),
        ("%x = %tabel->total", KeyError, "tabel"),
        ("%x = add i64 1, $STOP", KeyError, "STOP"),
        ("%x = %table->items", TypeError, "take its address"),
        ("%x = add i64 %table->tag, 1", RuntimeError, "'i32' but expected 'i64'"),
        ("%table->tag = add i64 1, 1", RuntimeError, "'i64' but expected 'i32'"),
    ],
)
def test_a_mistake_does_not_compile(line, error, message):
    with pytest.raises(error, match=message):
        run(f"  {line}\n  ret i64 0", Table())


def test_the_kernel_node_is_the_drivers():
    driver = pytest.importorskip("cuda.bindings.driver")
    names = [name for name, _ in KernelNode._fields_]
    ours = KernelNode(*range(1, len(names) + 1))
    theirs = driver.CUDA_KERNEL_NODE_PARAMS(ctypes.addressof(ours))
    assert {name for name in dir(theirs) if not name.startswith("_")} - {"getPtr"} == set(names)
    assert [int(getattr(theirs, name)) for name in names] == [getattr(ours, name) for name in names]
