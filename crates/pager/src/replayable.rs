//! The operators that may be called again, to make a storage that was dropped.

/// Each gives the same bits from the same arguments, and changes nothing but its output, its running
/// statistics and the random generator. Those that add with atomics are left out. Any may also be
/// written with a closing `_`, to work in place.
const NAMES: &str = "
    copy fill zero clone cat constant_pad_nd masked_fill where
    add sub rsub mul div neg abs pow sqrt rsqrt reciprocal exp log sin cos erf clamp clamp_min
    maximum minimum addcmul lerp
    relu leaky_relu threshold hardtanh hardswish hardsigmoid elu gelu glu silu mish softplus sigmoid tanh
    cudnn_batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_no_update native_layer_norm native_group_norm _fused_rms_norm
    _softmax _safe_softmax _log_softmax mean sum
    max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d
    upsample_nearest2d upsample_bilinear2d
    embedding gather index index_select
    mm addmm bmm baddbmm convolution
    native_dropout _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention
";

/// Takes an operator's name, with its namespace and without its overload.
pub fn is_replayable(name: &str) -> bool {
    let name = name.strip_prefix("aten::").map(|name| name.strip_suffix('_').unwrap_or(name));
    NAMES.split_whitespace().any(|listed| Some(listed) == name)
}
