// A library that works with CUPTI or without it, and tells which by a weak import.
#include <cupti.h>

#pragma weak cuptiActivityEnable

int has_cupti(void) { return cuptiActivityEnable != NULL; }
