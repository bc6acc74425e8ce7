// Runs kernels for tests/kernels/remote.py, so that a library can be tested under a sanitizer or an emulator.
//
// A request is the kernel's name, the buffers, the pointers inside them, and the arguments. The reply is the buffers.
#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

using Bytes = std::vector<char>;
using Word = int64_t;

Bytes take(Word size) {
  Bytes bytes(size);
  if (fread(bytes.data(), 1, size, stdin) != size_t(size)) exit(0);
  return bytes;
}

Word word() { return *(Word*)take(sizeof(Word)).data(); }

int main(int, char** argv) {
#ifdef __x86_64__
  syscall(SYS_arch_prctl, 0x1023, 18);  // ARCH_REQ_XCOMP_PERM for AMX's tiles, as `hardware.enable_amx` asks.
#endif
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return fprintf(stderr, "%s\n", dlerror());
  while (true) {
    // On x86-64 and AArch64, a float is passed apart from the integers, so this type fits every kernel.
    const auto kernel =
        (bool (*)(Word, Word, Word, Word, Word, Word, Word, Word, float))dlsym(library, take(word()).data());
    std::vector<Bytes> buffers(word());
    for (Bytes& buffer : buffers) buffer = take(word());
    for (Word pointers = word(); pointers--;) {
      const Word holder = word(), offset = word(), address = (Word)buffers[word()].data();
      std::memcpy(buffers[holder].data() + offset, &address, sizeof address);
    }
    const Word* a = (Word*)buffers[0].data();
    if (!kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], *(float*)(a + 8))) return 1;
    for (const Bytes& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
    fflush(stdout);
  }
}
