// The kernels, as one translation unit.
#include "scale_shift_add.h"
#include "conv_forward.h"
#include "max_pool.h"
#include "conv_backward_input.h"
#include "conv_backward_weight.h"
