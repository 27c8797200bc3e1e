// <cooperative_groups/scan.h> for the host device. The scans are beside reduce, which uses them.
#pragma once

#include "multipeer/host/toolkit/cooperative_groups/reduce.h"
