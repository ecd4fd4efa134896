// Stands in for the calls of cuBLAS and cuDNN whose answers PyTorch reads. Each returns 0, for
// success. A descriptor is 512 bytes from build.py's stubs, which this file lays out as it likes.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

using Any = void*;

struct TensorDescriptor {
  int type, rank, sizes[8];
};

// As in cuDNN, dropout draws from a state buffer that each forward call advances. Here the draw is
// a counter. It is left in the reserve space, where the backward call finds it.
struct Dropout {
  float rate;
  long* state;
};

struct Rnn {
  int gates, inputs, hidden, layers, directions, item_bytes;
  Dropout dropout;

  // A `layer` counts each direction apart.
  long inputs_of(int layer) const { return layer < directions ? inputs : hidden * directions; }

  long bytes_before(int layer) const {
    long items = 0;
    for (int earlier = 0; earlier < layer; earlier++)
      items += gates * hidden * (inputs_of(earlier) + hidden + 2);
    return items * item_bytes;
  }
};

std::vector<long> rnn_masks[2];  // forward, backward

template <typename T, typename Value>
int answer(T* result, Value value) {
  *result = value;
  return 0;
}

// Fills in one cudnnConvolution*AlgoPerf_t.
int one_algorithm(int* count, int* performance) {
  constexpr int kAlgorithm = 0, kDeterministic = 6;
  memset(performance, 0, 48);
  performance[kAlgorithm] = performance[kDeterministic] = 1;
  return answer(count, 1);
}

}  // namespace

extern "C" {

int mock_take_rnn_masks(int backward, long* masks, int room) {
  auto& log = rnn_masks[backward];
  int count = std::min<int>(room, log.size());
  std::copy(log.end() - count, log.end(), masks);
  log.clear();
  return count;
}

// cuBLAS

int cublasGetMathMode(Any, int* mode) { return answer(mode, 0); }
int cublasGetPointerMode_v2(Any, int* mode) { return answer(mode, 0); }

int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any result, int* count) {
  memset(result, 0, 96);
  return answer(count, 1);
}

// Tensors

int cudnnSetTensorNdDescriptor(TensorDescriptor* tensor, int type, int rank, int* sizes, int*) {
  *tensor = {type, rank};
  std::copy_n(sizes, rank, tensor->sizes);
  return 0;
}

int cudnnGetTensorNdDescriptor(TensorDescriptor* tensor, int, int* type, int* rank, int* sizes,
                               int*) {
  *type = tensor->type;
  std::copy_n(tensor->sizes, tensor->rank, sizes);
  return answer(rank, tensor->rank);
}

// Batch normalisation and convolutions, which need no workspace here

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Any, int, int, Any, Any, Any, Any, Any,
                                                             size_t* bytes) {
  return answer(bytes, 0);
}
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Any, int, int, Any, Any, Any, Any, Any, Any,
                                                      Any, size_t* bytes) {
  return answer(bytes, 0);
}
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Any, int, int, Any, Any, size_t* bytes) {
  return answer(bytes, 0);
}
int cudnnGetConvolutionForwardWorkspaceSize(Any, Any, Any, Any, Any, int, size_t* bytes) {
  return answer(bytes, 0);
}
int cudnnGetConvolutionBackwardDataWorkspaceSize(Any, Any, Any, Any, Any, int, size_t* bytes) {
  return answer(bytes, 0);
}
int cudnnGetConvolutionBackwardFilterWorkspaceSize(Any, Any, Any, Any, Any, int, size_t* bytes) {
  return answer(bytes, 0);
}
int cudnnGetConvolutionForwardAlgorithm_v7(Any, Any, Any, Any, Any, int, int* count, int* found) {
  return one_algorithm(count, found);
}
int cudnnGetConvolutionBackwardDataAlgorithm_v7(Any, Any, Any, Any, Any, int, int* count,
                                                int* found) {
  return one_algorithm(count, found);
}
int cudnnGetConvolutionBackwardFilterAlgorithm_v7(Any, Any, Any, Any, Any, int, int* count,
                                                  int* found) {
  return one_algorithm(count, found);
}
int cudnnFindConvolutionForwardAlgorithmEx(Any, Any, Any, Any, Any, Any, Any, Any, int, int* count,
                                           int* found) {
  return one_algorithm(count, found);
}
int cudnnFindConvolutionBackwardDataAlgorithmEx(Any, Any, Any, Any, Any, Any, Any, Any, int,
                                                int* count, int* found) {
  return one_algorithm(count, found);
}
int cudnnFindConvolutionBackwardFilterAlgorithmEx(Any, Any, Any, Any, Any, Any, Any, Any, int,
                                                  int* count, int* found) {
  return one_algorithm(count, found);
}

// RNNs

int cudnnDropoutGetStatesSize(Any, size_t* bytes) { return answer(bytes, 1 << 20); }

int cudnnRestoreDropoutDescriptor(Dropout* dropout, Any, float rate, long* state, size_t,
                                  unsigned long long) {
  return answer(dropout, Dropout{rate, state});
}

int cudnnSetDropoutDescriptor(Dropout* dropout, Any, float rate, long* state, size_t,
                              unsigned long long seed) {
  if (state) *state = seed % 1000 * 1000;
  return answer(dropout, Dropout{rate, state});
}

int cudnnSetRNNDescriptor_v8(Rnn* rnn, int, int cell, int, int bidirectional, int, int type, int,
                             int, int inputs, int hidden, int, int layers, Dropout* dropout,
                             unsigned) {
  constexpr int kLstm = 2, kGru = 3, kFloat = 0;
  int gates = cell == kLstm ? 4 : cell == kGru ? 3 : 1;
  return answer(
      rnn, Rnn{gates, inputs, hidden, layers, bidirectional + 1, type == kFloat ? 4 : 2, *dropout});
}

int cudnnSetRNNDataDescriptor(long* tokens, int, int, int length, int batch) {
  return answer(tokens, long(length) * batch);
}

int cudnnGetRNNWeightSpaceSize(Any, Rnn* rnn, size_t* bytes) {
  return answer(bytes, rnn->bytes_before(rnn->layers * rnn->directions));
}

// A layer holds each gate's matrix for the input, then those for the state, then the biases.
int cudnnGetRNNWeightParams(Any, Rnn* rnn, int layer, size_t, char* weights, int index,
                            TensorDescriptor* matrix, char** matrix_data, TensorDescriptor* bias,
                            char** bias_data) {
  const int gates = rnn->gates, hidden = rnn->hidden, inputs = rnn->inputs_of(layer);
  const long row_bytes = long(hidden) * rnn->item_bytes;
  weights += rnn->bytes_before(layer);
  if (matrix) {
    *matrix = {0, 3, {1, hidden, index < gates ? inputs : hidden}};
    *matrix_data =
        weights +
        row_bytes * (index < gates ? index * inputs : gates * inputs + (index - gates) * hidden);
  }
  if (bias) {
    *bias = {0, 3, {1, hidden, 1}};
    *bias_data = weights + row_bytes * (gates * (inputs + hidden) + index);
  }
  return 0;
}

int cudnnGetRNNTempSpaceSizes(Any, Rnn* rnn, int, long* tokens, size_t* work_bytes,
                              size_t* reserve_bytes) {
  *work_bytes = 4 * *tokens * rnn->hidden;
  if (reserve_bytes)
    *reserve_bytes = *work_bytes * (rnn->gates + 1) * rnn->layers * rnn->directions;
  return 0;
}

int cudnnRNNForward(Any, Rnn* rnn, int, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any,
                    size_t, Any, size_t, Any, size_t, long* reserve) {
  if (reserve) {
    *reserve = rnn->dropout.state ? ++*rnn->dropout.state : 0;
    rnn_masks[0].push_back(*reserve);
  }
  return 0;
}

int cudnnRNNBackwardData_v8(Any, Rnn*, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any,
                            Any, Any, size_t, Any, size_t, Any, size_t, long* reserve) {
  rnn_masks[1].push_back(*reserve);
  return 0;
}

// The graph interface, for attention. Lists of notes and knobs are empty, any other list has one
// item, and every number is zero.

int cudnnBackendCreateDescriptor(int, Any* descriptor) {
  return answer(descriptor, calloc(1, 512));
}

int cudnnBackendGetAttribute(Any, int name, int type, long room, long* count, Any items) {
  constexpr int kInt64 = 3, kNumericalNote = 11, kBehaviorNote = 19, kInt32 = 23, kChar = 24;
  constexpr int kKnobChoices = 302;
  bool empty =
      type == kNumericalNote || type == kBehaviorNote || type == kChar || name == kKnobChoices;
  if (count) *count = empty ? 0 : 1;
  if (items && room && type == kInt32) *static_cast<int*>(items) = 0;
  if (items && room && type == kInt64) *static_cast<long*>(items) = 0;
  return 0;
}

}  // extern "C"
