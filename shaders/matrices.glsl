// kernel.glsl, for a kernel on cooperative matrices. A subgroup holds each, and adds [M, K] times [K, N] to [M, N].
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#define HALVES
#include "kernel.glsl"

layout(constant_id = 6) const int M = 16;
layout(constant_id = 7) const int N = 16;
layout(constant_id = 8) const int K = 16;

#define Left coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define RoundedSums coopmat<float16_t, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

#define SUBGROUP int(gl_SubgroupID)
#define SUBGROUP_LANE int(gl_SubgroupInvocationID)

const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor, COLUMN_MAJOR = gl_CooperativeMatrixLayoutColumnMajor;
