import random
from collections import Counter
from dataclasses import replace

import pytest
from pooled import write_encoder

from gpucheck.stand_in import FakeGpu
from snugllm.engine.planning.advice.joint_verdict import joint_refusal, joint_remedies
from snugllm.engine.planning.lineup import Listed, Member, plan_together, settled
from snugllm.engine.planning.solver import least_capacity, solve
from support import GIB, MIB, edit_json, refused, write_model


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    """Configs alone, of tens to hundreds of megabytes."""
    folders = []
    for layers, width in ((4, 512), (12, 768), (20, 1024)):
        folders.append(folder := write_model(tmp_path_factory.mktemp("config")))
        (folder / "model.safetensors").unlink()
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 2 * width}
        edit_json(folder / "config.json", **sizes, head_dim=128, max_position_embeddings=16_384)
    folders.append(write_encoder(tmp_path_factory.mktemp("encoder")))
    return [Member.open(Listed(str(folder)), {}) for folder in folders]


def once(plans, problems):
    """The plans' totals, less the process for all but one: 150 + 64 + 128 MiB, or a context and drift."""
    device = problems[0].device
    process_bytes = 342 * MIB if device.kind == "cpu" else (320 + 32) * MIB + device.total_bytes // 64
    return sum(plan.total_bytes for plan in plans) - (len(plans) - 1) * process_bytes


@pytest.mark.parametrize("on_gpu", [False, True])
def test_models_fit_together_exactly_when_their_least_plans_do(members, machine, on_gpu):
    if on_gpu:
        machine(FakeGpu(total_bytes=8 * GIB))
    rng, seen = random.Random(on_gpu), Counter()
    for _ in range(40):
        some = rng.sample(members, rng.randint(1, 4))
        options = {"max_model_len": rng.choice([None, None, 4096]), "max_num_seqs": rng.choice([None, 8])}
        problems = [member.pose(options) for member in some]
        problems = [replace(each, overhead=each.estimator.estimated()) for each in problems]
        alone = [solve(problem) for problem in problems]
        least = [
            problem.plan(least_capacity(problem)) if problem.model.task == "generate" else None
            for problem in problems
        ]
        most_bytes = once(alone, problems)
        budget_bytes = int(most_bytes * rng.uniform(0.55, 1.1))
        joint = plan_together(some, options | {"memory_limit": budget_bytes})
        total_bytes = joint.total.bytes_on(joint.device.label)
        assert total_bytes == once(joint.plans, problems)
        assert joint.fits == (total_bytes <= budget_bytes)
        if all(least):
            assert joint.fits == (once(least, problems) <= budget_bytes)
        if budget_bytes >= most_bytes:
            assert [plan.capacity for plan in joint.plans] == [plan.capacity for plan in alone]
        for problem, plan in zip(problems, joint.plans, strict=True):
            for name, value in options.items():
                assert getattr(plan, name) == value or not value or problem.model.task != "generate"
        seen[joint.fits, budget_bytes >= most_bytes] += 1
    assert min(seen[False, False], seen[True, False], seen[True, True]) >= 3, seen


def test_a_tight_budget_never_shortens_an_encoders_512_tokens(tmp_path):
    twins = [Member.open(Listed(str(write_encoder(tmp_path, max_position_embeddings=512))), {})] * 2
    full_bytes = plan_together(twins, {}).total.bytes_on("cpu")
    joints = [plan_together(twins, {"memory_limit": full_bytes - short * MIB}) for short in range(0, 32, 2)]
    assert {joint.fits for joint in joints} == {True, False}
    assert {plan.max_model_len for joint in joints for plan in joint.plans} == {512}


def test_the_order_of_equal_models_decides_little(members):
    twins = [members[2], members[2]]
    full = plan_together(twins, {})
    budget_bytes = full.total.bytes_on("cpu") - 2 * full.plans[0].kv_cache_bytes * 3 // 4
    first, second = (
        plan.max_model_len for plan in plan_together(twins, {"memory_limit": budget_bytes}).plans
    )
    assert 1024 < first < full.plans[0].max_model_len and first == pytest.approx(second, rel=0.02)


def test_options_for_generating_leave_an_embedding_model_alone(members):
    options = {"max_model_len": 16_384, "kv_cache_dtype": "fp8", "tool_call_parser": "hermes"}
    joint = plan_together([members[0], members[3]], options)
    assert joint.fits and (joint.plans[0].max_model_len, joint.plans[0].kv_cache_dtype) == (16_384, "fp8")
    assert joint.plans[1].capacity == plan_together([members[3]], {}).plans[0].capacity


def test_every_remedy_fits(members):
    options = {"max_model_len": 16_384}
    needed_bytes = plan_together(members, options | {"memory_limit": MIB}).total.bytes_on("cpu")
    options["memory_limit"] = needed_bytes - 100 * MIB
    joint = plan_together(members, options)
    remedies = joint_remedies(members, options, joint)
    assert {"--kv-cache-dtype fp8", "--max-model-len 8192"} < {remedy.action for remedy in remedies}
    assert all(plan_together(members, remedy.options).fits != remedy.on_demand for remedy in remedies)
    with refused("does_not_fit", "100 MiB more than the budget(.|\n)*--on-demand"):
        raise joint_refusal(members, joint, remedies)


def test_models_that_each_fill_a_gpu_get_one_each_and_keep_it(members, machine):
    machine(*(FakeGpu(uuid=f"GPU-{index}", total_bytes=2 * GIB) for index in range(2)))
    twins = [members[2], members[2]]
    alone, joint = plan_together(twins[:1], {"device": "cuda:0"}), plan_together(twins, {})
    assert joint.fits and [plan.max_model_len for plan in joint.plans] == [alone.plans[0].max_model_len] * 2
    assert {member.settings({}).device for member in settled(twins, joint)} == {"cuda:0", "cuda:1"}
