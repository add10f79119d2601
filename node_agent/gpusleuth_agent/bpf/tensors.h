// SPDX-License-Identifier: (GPL-2.0-only OR Apache-2.0)
// How large a PyTorch tensor is. No function tells, so this reads c10::TensorImpl, whose
// fields move between releases: a place counts only if its sizes multiply to its element count.
#pragma once
#include "uprobe.h"

#define UNKNOWN_BYTES (-1LL)
#define INLINE_DIMENSIONS 5
#define MOST_DIMENSIONS 8
#define MOST_TENSORS 64

struct shape {
    u64 dimensions;
    u64 sizes[INLINE_DIMENSIONS]; // With more dimensions, the first points to them all.
    u64 strides[INLINE_DIMENSIONS];
    u64 storage_offset;
    u64 elements;
    u16 type;
    u8 device, device_index, has_device;
};

// By c10::ScalarType, whose numbers saved models fix. Packed types have no size here.
INLINE u64 element_size(u16 type)
{
    switch (type) {
    case 0: case 1: case 11: case 23: case 24: case 25: case 26: case 44: return 1;
    case 2: case 5: case 15: case 27: return 2;
    case 3: case 6: case 8: case 28: return 4;
    case 4: case 7: case 9: case 29: return 8;
    case 10: return 16;
    }
    return 0;
}

// These are global, so that the verifier walks each loop once.
__attribute__((noinline)) s64 shape_bytes(u64 address)
{
    struct shape shape;
    if (bpf_probe_read_user(&shape, sizeof(shape), (void *)address))
        return UNKNOWN_BYTES;
    u64 sizes = shape.dimensions > INLINE_DIMENSIONS ? shape.sizes[0] : address + 8, product = 1;
    if (shape.dimensions > MOST_DIMENSIONS || shape.has_device != 1)
        return UNKNOWN_BYTES;
    for (u64 i = 0; i < MOST_DIMENSIONS && i < shape.dimensions; i++)
        product *= user_word(sizes + 8 * i);
    u64 size = element_size(shape.type);
    bool agrees = product == shape.elements && product < 1ULL << 48;
    return size && agrees ? product * size : UNKNOWN_BYTES;
}

// `tensor` is the address of an at::Tensor.
__attribute__((noinline)) s64 tensor_bytes(u64 tensor)
{
    u64 impl = user_word(tensor);
    if (!user_word(impl + 16)) // A sparse tensor has no storage, and its shape is not its size.
        return UNKNOWN_BYTES;
    // The slot for the Python object, before the shape, is two words in 2.6 and one in 2.13.
    s64 bytes = shape_bytes(impl + 64);
    return bytes == UNKNOWN_BYTES ? shape_bytes(impl + 56) : bytes;
}

// `list` is the address of a std::vector<at::Tensor>.
__attribute__((noinline)) s64 list_bytes(u64 list)
{
    u64 first = user_word(list), count = (user_word(list + 8) - first) / 8;
    s64 total = 0;
    if (!first || count > MOST_TENSORS)
        return UNKNOWN_BYTES;
    for (u64 i = 0; i < MOST_TENSORS && i < count; i++) {
        s64 bytes = tensor_bytes(first + 8 * i);
        if (bytes < 0)
            return UNKNOWN_BYTES;
        total += bytes;
    }
    return total;
}

__attribute__((noinline)) u64 shape_elements(u64 address, u64 per_column)
{
    struct shape shape;
    if (bpf_probe_read_user(&shape, sizeof(shape), (void *)address) || shape.has_device != 1)
        return 0;
    u64 product = 1;
#pragma unroll
    for (u64 i = 0; i < INLINE_DIMENSIONS; i++)
        product *= i < shape.dimensions ? shape.sizes[i] : 1;
    if (shape.dimensions < 2 || shape.dimensions > INLINE_DIMENSIONS || product != shape.elements)
        return 0;
    return per_column && product ? product / shape.sizes[1] : product;
}

// Of a tensor with two to five dimensions, or else 0. A column is an index of the second.
INLINE u64 tensor_elements(u64 tensor, bool per_column)
{
    u64 impl = user_word(tensor);
    return shape_elements(impl + 56, per_column) ?: shape_elements(impl + 64, per_column);
}
