// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// The operands of a matrix product or a convolution, whose tag says which argument holds the weights.
#pragma once
#include "tensors.h"

// `back` is 0 for the weights, and 1 for the input.
INLINE u64 operand(void *ctx, struct hit *hit, const int back)
{
    u64 first = argument(ctx, 1 - back), second = argument(ctx, 2 - back);
    u64 third = argument(ctx, 3 - back);
    return hit->tag == 1 ? first : hit->tag == 2 ? second : third;
}

// Each weight meets each row, or pixel, of the input once. A convolution's stride is ignored.
INLINE u64 multiply_adds(void *ctx, struct hit *hit)
{
    return tensor_elements(operand(ctx, hit, 1), true) * tensor_elements(operand(ctx, hit, 0), false);
}
