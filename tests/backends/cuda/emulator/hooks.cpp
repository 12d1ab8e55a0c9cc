// What runtime.py puts in place of the CUDA runtime's and driver's functions inside CuPy.
#include <stdint.h>

#include <utility>

extern "C" {
extern char _Py_NoneStruct;
void Py_IncRef(void*);
void* PyObject_CallFunction(void*, const char*, ...);

int current_device;
long free_launches;
void* handlers[16];
void* forwarders[16];

// The calls that a launch makes cost nothing, so that host timings hold CuPy but no driver.
void* do_nothing() { return Py_IncRef(&_Py_NoneStruct), &_Py_NoneStruct; }
void* count_launch() { return free_launches++, do_nothing(); }
void* set_device(int index) { return current_device = index, do_nothing(); }
int get_device() { return current_device; }

// As one thread of a cuBLAS kernel may sum: a single float32 chain for each result.
void multiply_in_order(const float* a, const float* b, float* out, long m, long n, long k) {
  for (long i = 0; i < m; i++) {
    for (long step = 0; step < k; step++) {
      for (long j = 0; j < n; j++) out[i * n + j] += a[i * k + step] * b[step * n + j];
    }
  }
}
}

// Unlike a ctypes callback, this lets an exception through to CuPy's caller. It takes as many
// arguments as the longest function has, and the handler ignores the rest.
template <int INDEX, class... Words>
void* forward(Words... words) {
  return PyObject_CallFunction(handlers[INDEX], "nnnnnnnnnnn", words...);
}

template <int... INDEX>
bool list_forwarders(std::integer_sequence<int, INDEX...>) {
  typedef intptr_t W;
  return ((forwarders[INDEX] = (void*)forward<INDEX, W, W, W, W, W, W, W, W, W, W, W>) && ...);
}
static const bool listed = list_forwarders(std::make_integer_sequence<int, 16>());
