"""Libraries' classes, lists and dictionaries."""

import copy
import json
import os
import pickle
import random
from functools import cache

import numpy as np
import pytest

import packrt


@cache
def library(name):
    return packrt.load_module(os.environ[f"PACKRT_TEST_{name}"])


def cpp_class(name):
    library("FFI_CLASSES")
    return packrt.get_class(f"testing.{name}")


def test_a_class_is_a_python_class():
    base, derived = cpp_class("TestObjectBase"), cpp_class("TestObjectDerived")
    thing = derived({"k": 1}, [4, 5], v_str="named")
    assert isinstance(thing, base) and isinstance(thing, packrt.Object)
    assert not isinstance(base(), derived) and derived is cpp_class("TestObjectDerived")
    assert (thing.v_map, thing.v_array, thing.v_str) == ({"k": 1}, (4, 5), "named")
    thing.v_i64 += 20
    assert thing.add_i64(12) == base.add_i64(thing, 12) == 42
    assert {"v_i64", "v_map", "add_i64"} <= set(dir(thing))
    assert base.v_i64.__doc__ == "v_i64: int\n\ni64 field"

    returned = packrt.get_global_func("testing.echo")(thing)
    assert type(returned) is derived and returned == thing and len({returned, thing}) == 1
    assert base() != base()


def test_a_python_subclass_adds_methods():
    class Pair(cpp_class("TestIntPair")):
        def mean(self):
            return self.sum() / 2

    assert Pair(2, 3).mean() == 2.5


def test_constructors_bind_arguments_as_tvm_ffi_does():
    import tvm_ffi.testing

    ours, theirs = cpp_class("TestCxxAutoInit"), tvm_ffi.testing._TestCxxAutoInit
    calls = [((1,), {"c": 3}), ((1, 4), {"c": 3}), ((), {"a": 1, "c": 3, "d": 5}), ((1,), {})]
    calls += [((1, 2, 3), {"c": 3}), ((1,), {"a": 1, "c": 3}), ((1,), {"b": 2, "c": 3})]

    def outcome(make, args, fields):
        try:
            made = make(*args, **fields)
        except TypeError:
            return None
        return made.a, made.b, made.c, made.d

    expected = [outcome(theirs, *call) for call in calls]
    assert [outcome(ours, *call) for call in calls] == expected
    assert expected.count(None) == 4


def test_errors_keep_their_kind():
    pair = cpp_class("TestIntPair")(1, 2)
    with pytest.raises(KeyError, match="testing.Absent"):
        cpp_class("Absent")
    with pytest.raises(AttributeError, match="read-only"):
        pair.a = 3
    with pytest.raises(AttributeError):
        pair.misspelt = 3
    with pytest.raises(TypeError, match="v_i64"):
        cpp_class("TestObjectBase")().v_i64 = "text"
    for duplicate in (pickle.dumps, copy.copy):
        with pytest.raises(TypeError):
            duplicate(pair)


def test_xgrammar_masks_tokens():
    library("XGRAMMAR")

    def xgrammar(name):
        return packrt.get_class(f"xgrammar.tvm_ffi_binding.{name}")

    words = [b"</s>", b"true", b"false", b"null", b"7"]
    compiler = xgrammar("GrammarCompiler")(
        xgrammar("TokenizerInfo")(words, 0, len(words), [0], False), 1, True, -1, False
    )
    schema = json.dumps({"type": "boolean"})
    grammar = compiler.compile_json_schema(schema, False, None, None, True, None, False)
    matcher = xgrammar("GrammarMatcher")(grammar, None, False, -1, None)
    mask = np.zeros((1, 1), "int32")
    matcher.fill_next_token_bitmask(mask, 0, False)
    assert mask[0, 0] & 0b11111 == 0b00110
    assert not matcher.accept_token(4, False) and matcher.accept_token(2, False)
    assert "root" in xgrammar("Grammar").from_ebnf('root ::= "a"', "root").to_string()
    with pytest.raises(RuntimeError, match="missing"):
        xgrammar("Grammar").from_ebnf("root ::= missing", "root")
    with pytest.raises(TypeError, match="takes no arguments by name"):
        xgrammar("BatchGrammarMatcher")(max_threads=2)


def test_containers_are_shared_with_cpp():
    cpp = library("CONTAINERS")
    rows = cpp["rows"](3)
    assert isinstance(rows, packrt.List) and rows == [[0, 0], [1, 1], [2, 4]]
    rows[-1].append(8)
    assert cpp["total"]({"rows": rows[2], "more": [1]}) == 15

    named = packrt.Dict({"a": 1})
    for number in range(20):
        cpp["dict_set"](named, number, str(number))
    del named[3]
    assert named == {"a": 1} | {number: str(number) for number in range(20) if number != 3}
    assert list(named)[:3] == ["a", 0, 1] and named.get(3) is None and named != {}
    with pytest.raises(KeyError):
        del named[3]
    with pytest.raises(TypeError, match="as a key"):
        named[1, 2] = 3
    named.clear()
    named["itself"] = named
    assert repr(named) == "packrt.Dict({'itself': <Dict of 1>})"
    named.clear()


def test_a_dict_is_read_whatever_its_keys_and_drained_in_order():
    paired = packrt.Dict()
    library("CONTAINERS")["dict_set"](paired, (1, 2), "a")
    assert list(paired.items()) == [((1, 2), "a")] and "a" in paired.values()
    assert paired == {(1, 2): "a"} and repr(paired) == "packrt.Dict({<tuple of 2>: 'a'})"

    squares = packrt.Dict((n, n * n) for n in range(50))
    assert [squares.popitem() for _ in range(50)] == [(n, n * n) for n in range(50)]
    with pytest.raises(KeyError, match="empty"):
        squares.popitem()


def test_a_list_behaves_as_pythons_does():
    ours, expected, draw = packrt.List(range(6)), list(range(6)), random.Random(0)
    for step in range(600):
        index = draw.randint(-8, 8)
        part = slice(index, draw.choice([None, -2, 3, 7]), draw.choice([None, 2, -1]))
        name, *args = draw.choice(
            [
                ("append", step),
                ("extend", [step, step]),
                ("insert", index, step),
                ("pop", index),
                ("reverse",),
                ("__getitem__", part),
                ("__setitem__", index, step),
                ("__setitem__", part, [step, -step]),
                ("__delitem__", part),
            ]
        )
        outcomes = []
        for sequence in (ours, expected):
            try:
                outcomes.append(getattr(sequence, name)(*args))
            except (IndexError, ValueError) as error:
                outcomes.append(type(error))
        assert outcomes[0] == outcomes[1] and ours == expected, (name, args)
