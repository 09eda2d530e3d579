// A fake libnccl.so.2, compiled against NCCL's own header. It sums floats among the
// processes of one machine, through a file in FAKE_NCCL_DIRECTORY. FAKE_NCCL_FAULT injects one
// of these faults:
//
//   peer_stall   the all-reduce never returns, unless NCCL_P2P_DISABLE=1
//   peer_wrong   the all-reduce returns a wrong sum, unless NCCL_P2P_DISABLE=1
//   slow_load    the first load never finishes, as with a cold file server
//   stall        the all-reduce never returns
//   setup_stall  ncclCommInitRank never returns
//   setup_error  ncclCommInitRank fails on the last rank
//   crash        the last rank is killed in the all-reduce
#include <cuda.h>
#include <fcntl.h>
#include <nccl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { kMaxElementCount = 1 << 22 };

struct SharedState {
  atomic_int joined, added;
  atomic_int sums[kMaxElementCount];
};

struct ncclComm {
  struct SharedState* shared;
  int rank, size;
};

static int env_equals(const char* variable, const char* value) {
  return getenv(variable) && strcmp(getenv(variable), value) == 0;
}
static int has_fault(const char* name) { return env_equals("FAKE_NCCL_FAULT", name); }
static int has_peer_fault(const char* name) {
  return has_fault(name) && !env_equals("NCCL_P2P_DISABLE", "1");
}

static void wait_at_barrier(atomic_int* count, int size) {
  for (++*count; *count < size;) usleep(1000);
}

ncclResult_t ncclGetVersion(int* version) {
  while (has_peer_fault("slow_load")) pause();
  *version = NCCL_VERSION(2, 99, 1);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "unhandled system error" : "another error";
}

const char* ncclGetLastError(ncclComm_t comm) { return "No space left on device\n\033[2J"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  memset(id, 0xfe, sizeof *id);
  snprintf(id->internal, sizeof *id, "%d", getpid());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  CUdevice device;
  if (cuCtxGetDevice(&device) != CUDA_SUCCESS) return ncclUnhandledCudaError;
  if (id.internal[sizeof id - 1] != (char)0xfe || rank >= size) return ncclInvalidArgument;
  if (kill(atoi(id.internal), 0) != 0) return ncclRemoteError;  // The ID's creator must be alive.
  puts("NCCL INFO goes to standard output");
  fflush(stdout);
  while (has_fault("setup_stall")) pause();
  if (has_fault("setup_error") && rank == size - 1) return ncclSystemError;

  char path[4096];
  snprintf(path, sizeof path, "%s/nccl-%s", getenv("FAKE_NCCL_DIRECTORY"), id.internal);
  const int file = open(path, O_RDWR | O_CREAT, 0600);
  if (ftruncate(file, sizeof(struct SharedState)) != 0) return ncclSystemError;
  *comm = malloc(sizeof **comm);
  **comm = (struct ncclComm){
      mmap(NULL, sizeof(struct SharedState), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), rank,
      size};
  wait_at_barrier(&(*comm)->shared->joined, size);
  if (rank == 0) unlink(path);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclFloat32 || op != ncclSum || count > kMaxElementCount) return ncclInvalidArgument;
  while (has_fault("stall") || has_peer_fault("peer_stall")) pause();
  if (has_fault("crash") && comm->rank == comm->size - 1) raise(SIGKILL);
  float* values = malloc(count * sizeof(float));
  if (cuStreamSynchronize(stream) ||
      cuMemcpyDtoH(values, (CUdeviceptr)input, count * sizeof(float)))
    return ncclUnhandledCudaError;
  for (size_t i = 0; i < count; ++i) comm->shared->sums[i] += (int)values[i];
  wait_at_barrier(&comm->shared->added, comm->size);
  for (size_t i = 0; i < count; ++i) values[i] = comm->shared->sums[i];
  values[count - 1] += has_peer_fault("peer_wrong");
  const CUresult result = cuMemcpyHtoD((CUdeviceptr)output, values, count * sizeof(float));
  free(values);
  return result ? ncclUnhandledCudaError : ncclSuccess;
}
