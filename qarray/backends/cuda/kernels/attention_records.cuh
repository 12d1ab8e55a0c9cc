// What attention's two kernels share. A piece of the positions leaves a record for each row of
// queries: its weighted values, and then these terms.
#pragma once
#include "addressing.cuh"

enum RecordTerm { PEAK, TOTAL, STRETCH, RECORD_TERMS };

// The weight of a score that is `below` the peak. Queries are shrunk so that no score overflows, and
// `stretch` makes a power of two of the difference.
DEVICE float share_of(float below, float stretch) { return exp2f(below * stretch); }
