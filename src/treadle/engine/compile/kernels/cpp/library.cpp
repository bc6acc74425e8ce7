// The kernels, as one translation unit.
#include "combine.h"
#include "forward.h"
#include "pool.h"
#include "to_input.h"
#include "to_weights.h"
