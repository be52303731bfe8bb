// `cargo fuzz` instruments this library too, and the fuzzer does not export the hooks that it then
// calls. These do nothing, so the fuzzer is guided by the program alone.

#define HIDDEN __attribute__((visibility("hidden")))
#define IGNORE(hook) HIDDEN void __sanitizer_cov_##hook(void) {}

HIDDEN __thread unsigned long __sancov_lowest_stack;

IGNORE(8bit_counters_init) IGNORE(pcs_init) IGNORE(trace_pc_indir) IGNORE(trace_switch)
IGNORE(trace_cmp1) IGNORE(trace_cmp2) IGNORE(trace_cmp4) IGNORE(trace_cmp8)
IGNORE(trace_const_cmp1) IGNORE(trace_const_cmp2) IGNORE(trace_const_cmp4) IGNORE(trace_const_cmp8)
IGNORE(trace_div4) IGNORE(trace_div8) IGNORE(trace_gep)
