// The kernels, as one translation unit. Each adds to the `sums` that it is given, so the caller zeroes those.
#include "conv_backward_input.h"
#include "conv_backward_weight.h"
#include "conv_forward.h"
#include "depthwise.h"
#include "elementwise.h"
#include "max_pool.h"
#include "winograd.h"
