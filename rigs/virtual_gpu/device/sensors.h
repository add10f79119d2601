// What the nodes show of their hardware. Paths are relative to the machine's folder.
#pragma once
#include "engine.h"

#define SENSOR_PERIOD 0.05

void publish_gpus(double seconds);
void publish_ports(double seconds);
