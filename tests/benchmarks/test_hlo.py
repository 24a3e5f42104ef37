# ruff: noqa: E501
from benchmarks import hlo

PROGRAM = """
%slicing (p: bf16[4,1024,1024]) -> bf16[1024,1024] {
  %p = bf16[4,1024,1024]{2,1,0} parameter(0)
  ROOT %slice = bf16[1,1024,1024]{2,1,0} slice(%p), slice={[0:1], [0:1024], [0:1024]}
}

%multiplying (p: bf16[4,1024,1024]) -> bf16[1024,1024] {
  %p.1 = bf16[4,1024,1024]{2,1,0} parameter(0)
  ROOT %dot = bf16[1024,1024]{1,0} dot(%p.1, %p.1)
}

%writing (p: bf16[4,1024,1024]) -> bf16[4,1024,1024] {
  %p.2 = bf16[4,1024,1024]{2,1,0} parameter(0)
  ROOT %write = bf16[4,1024,1024]{2,1,0} dynamic-update-slice(%p.2, %p.2)
}

%body (t: (s32[], bf16[4,1024,1024])) -> (s32[], bf16[4,1024,1024]) {
  %t = (s32[], bf16[4,1024,1024]{2,1,0}) parameter(0)
  %stack = bf16[4,1024,1024]{2,1,0} get-tuple-element(%t), index=1
  %taken = bf16[1,1024,1024]{2,1,0} fusion(%stack), kind=kLoop, calls=%slicing, metadata={op_name="jit(f)/mlp"}
  %product = bf16[1024,1024]{1,0} fusion(%stack), kind=kCustom, calls=%multiplying
  ROOT %same = (s32[], bf16[4,1024,1024]{2,1,0}) tuple(%taken, %stack)
}

ENTRY %main (w: bf16[4,1024,1024], logits: f32[2,50000]) -> f32[2,50000] {
  %w = bf16[4,1024,1024]{2,1,0} parameter(0), metadata={op_name="weights"}
  %logits = f32[2,50000]{1,0} parameter(1), metadata={op_name="logits"}
  %written = bf16[4,1024,1024]{2,1,0} fusion(%w), kind=kLoop, calls=%writing
  %start = (s32[], bf16[4,1024,1024]{2,1,0}) tuple(%logits, %written)
  %known = (s32[], bf16[4,1024,1024]{2,1,0}) while(%start), body=%body, backend_config={"known_trip_count":{"n":"4"}}
  %unknown = (s32[], bf16[4,1024,1024]{2,1,0}) while(%known), body=%body
  %few = f32[2,64]{1,0} slice(%logits), slice={[0:2], [0:64]}
  %short = f32[2,64]{1,0} sort(%few), dimensions={1}
  ROOT %long = f32[2,50000]{1,0} sort(%logits), dimensions={1}
}
"""


def test_loops_sorts_and_copies_are_counted_as_often_as_they_run():
    launches = hlo.launches(PROGRAM, resident="weights")
    assert hlo.totals(launches) == {
        "launches": 14,
        "kernel": 8,
        "copy": 5,
        "vocabulary sort": 1,
        "loop": 4,
        "loop of unknown length": 1,
    }
    assert {each.scope for each in launches if each.kind == "copy"} == {"jit(f)/mlp"}
    assert hlo.totals(hlo.launches(PROGRAM, resident="cache"))["copy"] == 0
