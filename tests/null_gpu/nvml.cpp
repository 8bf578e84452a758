// Stands in for the management library, which LibTorch asks about a GPU that is out of memory. The
// real one would not know a null GPU. 0 is success.

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2() { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* count) {
  *count = 0;
  return 0;
}

// LibTorch only checks that these exist. 3 is "not supported".
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 3; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 3; }
int nvmlSystemGetCudaDriverVersion_v2() { return 3; }

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
