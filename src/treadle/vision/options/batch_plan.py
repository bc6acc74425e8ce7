"""Translates a recipe into the engine's `Plan`."""

from dataclasses import replace

from treadle.engine.layout import layouts
from treadle.engine.plan import Plan, divisors
from treadle.errors import DimensionError, InputError, join_or
from treadle.vision.options.recipe import Recipe


def make_plan(recipe: Recipe) -> Plan:
    replicas, group = recipe.num_replicas, recipe.dbn_replica_group_size
    if replicas % group:
        valid = join_or(divisors(replicas))
        raise DimensionError(f"dbn-replica-group-size={group} does not divide num-replicas={replicas}; use {valid}")
    accumulation = recipe.gradient_accumulation_count or 1
    if recipe.global_batch_size is not None:
        if recipe.gradient_accumulation_count is not None:
            raise InputError("global-batch-size and gradient-accumulation-count set the same thing; give one")
        micro_step = recipe.micro_batch_size * replicas
        accumulation = round(recipe.global_batch_size / micro_step)
        if accumulation == 0:
            raise DimensionError(
                f"global-batch-size={recipe.global_batch_size} is less than the {micro_step:,} images of one "
                "micro-step; raise it, or lower micro-batch-size or num-replicas"
            )
    pipelined = recipe.pipeline_splits or (recipe.pipeline_stages or 1) > 1
    if not pipelined and (recipe.recomputation or recipe.device_mapping[1:]):
        raise InputError("recomputation and device-mapping need pipeline-splits or pipeline-stages")
    stages, proportions = recipe.pipeline_stages or len(recipe.pipeline_splits) + 1, recipe.available_memory_proportion
    if len(proportions) not in (0, 1, 2 * stages):
        raise DimensionError(f"available-memory-proportion has {len(proportions)} values; give 1 or {2 * stages}")
    if recipe.auto_loss_scaling and recipe.loss_scaling:
        raise InputError("loss-scaling and auto-loss-scaling set the same thing; give one")
    if recipe.shard == "weights" and recipe.has_probe:
        raise InputError(
            "shard=weights cannot fit a linear probe, which runs the whole model in each process; "
            "use --shard optimizer, or --linear-probe false"
        )
    dynamic = recipe.auto_loss_scaling or (recipe.loss_scaling is None and recipe.precision.startswith("16."))
    forces_compile = recipe.compile == "auto" and (recipe.compile_only or recipe.mlperf_logging)
    return Plan(
        recipe.micro_batch_size,
        accumulation=accumulation,
        replicas=replicas,
        norm_group=group,
        precision=recipe.precision,
        loss_scale="dynamic" if dynamic else recipe.loss_scaling or None,
        stochastic_rounding=recipe.stochastic_rounding != "OFF" and recipe.precision == "16.16",
        check_numerics=recipe.fp_exceptions,
        seed=recipe.seed,
        compile="on" if forces_compile else recipe.compile,
        splits=recipe.pipeline_splits,
        stages=recipe.pipeline_stages,
        device_mapping=recipe.device_mapping,
        schedule=recipe.pipeline_schedule,
        recompute=recipe.recomputation,
        shard=recipe.shard,
        overlap_copies=recipe.overlap_copies,
        cuda_graphs=recipe.cuda_graphs,
    )


def plans_by_processes(plan: Plan) -> dict[int, Plan]:
    """Return the plan to run for each valid number of processes.

    A one-replica plan splits its micro-batch over the processes. They share batch statistics, so the result is equal.
    """
    if plan.replicas == plan.stage_count == 1:
        size = plan.micro_batch
        return {n: replace(plan, micro_batch=size // n, replicas=n, norm_group=n) for n in divisors(size)}
    return dict.fromkeys(layouts(plan, plan.stage_count), plan)
