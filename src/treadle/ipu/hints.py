"""Hints: options that only mean something on an IPU. They are accepted, and have no effect."""

from typing import Any

CONFIG_HINTS: dict[str, dict[str, Any]] = {
    "": {
        "compilation_poplar_options": {},
        "gcl_poplar_options": {},
        "selection_order": None,
        "serialization_output_folder": "",
    },
    "convolutions": {"poplar_options": {}},
    "device_connection": {"enable_remote_buffers": False, "version": ""},
    "experimental": {
        "always_rearrange_copies_on_the_host": False,
        "enable_prng_stability": False,
        "enable_remote_buffer_embedding": False,
    },
    "floating_point_behaviour": {"nanoo": False},
    "io_tiles": {"available_memory_proportion": 0.9, "num_io_tiles": 0, "place_ops_on_io_tiles": False},
    "ipu_model": {"compile_ipu_code": True, "tiles_per_ipu": 0, "version": "ipu2"},
    "matmuls": {"clear_pass_type": False, "poplar_options": {}},
    "norms": {"use_stable_statistics": False},
    "optimizations": {
        "cholesky_block_size": 0,
        "combine_embedding_lookups": False,
        "combine_matmuls": False,
        "enable_dynamic_slice_replacement": True,
        "enable_fast_math": False,
        "enable_gather_simplifier": True,
        "enable_graph_outlining": True,
        "maximum_all_gather_buffer_size": 0,
        "maximum_cross_replica_sum_buffer_size": 0,
        "maximum_inter_ipu_copies_buffer_size": 0,
        "maximum_reduce_many_buffer_size": 0,
        "maximum_reduce_scatter_buffer_size": 0,
        "maximum_send_recv_cluster_size": 0,
        "merge_infeed_io_copies": True,
        "merge_remote_buffers": None,
        "minimum_remote_tensor_size": 128,
        "prefetch_data_streams": True,
        "triangular_solve_expander_block_size": 0,
    },
    "optimizations.math": {"dot_strength": True, "fast": False},
    "pooling": {"poplar_options": {}},
    "scheduling": {
        "algorithm": None,
        "maximum_scheduler_lookahead_depth": 5,
        "maximum_scheduler_search_space_size": 64,
    },
    "slices": {"poplar_options": {}},
}
"""The ignored fields of `IPUConfig` and their defaults, by section."""

KEYWORD_HINTS: dict[str, tuple[str, ...]] = {
    "set_gradient_accumulation_options": ("offload_weight_update_variables", "use_v2_gradient_accumulation_optimizer"),
    "set_pipelining_options": (
        "accumulate_outfeed",
        "backward_propagation_stages_poplar_options",
        "forward_propagation_stages_poplar_options",
        "offload_activations",
        "offload_gradient_accumulation_buffers",
        "offload_weight_update_variables",
        "offload_weights",
        "recomputation_mode",
        "weight_update_poplar_options",
    ),
    "set_infeed_queue_options": ("prefetch_depth",),
    "set_outfeed_queue_options": ("buffer_depth",),
    "IPUInfeedQueue": ("device_ordinal", "optimise_latency", "prefetch_depth"),
    "IPUOutfeedQueue": ("buffer_depth", "device_ordinal"),
    "IPUStrategy": ("enable_dataset_iterators", "ipu_device"),
}
