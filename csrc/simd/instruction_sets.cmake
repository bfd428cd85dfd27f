# The instruction sets, the fastest first. To add one, write its vector layer as simd/NAME.h and add a row here.
#
#   instruction_set(NAME ARCHITECTURE "FLAGS" "TEST")
#
# FLAGS are the compiler's. TEST is a C++ expression, in the terms of kernels/dispatch.cpp, that says whether the
# processor runs the result. The build, the choice at run time and tests/native all read these rows.

instruction_set(avx512 x86_64 "-mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512vnni" "HAS(avx512bw) && HAS(avx512vnni)")
instruction_set(avxvnni x86_64 "-mavx2 -mfma -mf16c -mavxvnni" "HAS(avx2) && HAS(fma) && has_avx_vnni()")
# Every processor with AVX2 and FMA has F16C, about which older compilers cannot ask.
instruction_set(avx2 x86_64 "-mavx2 -mfma -mf16c" "HAS(avx2) && HAS(fma)")
instruction_set(neon aarch64 "-march=armv8.2-a+dotprod" "HAS(ASIMDDP)")
instruction_set(portable any "" "true")
