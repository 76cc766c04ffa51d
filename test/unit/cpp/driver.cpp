// Runs the library's calls for another process, so that a build can be tested under a sanitizer or an emulator.
//
// A request is its buffers, and then one call whose arguments give a buffer's number and an offset for their address.
// Each buffer gets an allocation of its exact size. The answer is the refusal, if any, and the buffers.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "library.cpp"

static Index read_number() {
    Index number;
    if (std::fread(&number, sizeof number, 1, stdin) != 1) std::exit(0);
    return number;
}

static std::vector<char> read_bytes() {
    std::vector<char> bytes(read_number());
    if (!bytes.empty() && std::fread(bytes.data(), bytes.size(), 1, stdin) != 1) std::exit(1);
    return bytes;
}

static void write_bytes(const char* bytes, Index size) {
    std::fwrite(&size, sizeof size, 1, stdout);
    if (size) std::fwrite(bytes, size, 1, stdout);
}

int main() {
    const Index panel_rows = baton_panel_rows();
    std::fwrite(&panel_rows, sizeof panel_rows, 1, stdout);
    while (!std::fflush(stdout)) {
        const Index threads = read_number();
        std::vector<std::vector<char>> buffers(read_number());
        for (auto& buffer : buffers) buffer = read_bytes();
        std::vector<char> call = read_bytes();
        Argument* arguments = reinterpret_cast<Argument*>(call.data() + sizeof(Call));
        for (Index at = 0; at < reinterpret_cast<Call*>(call.data())->count; at++) {
            const Index buffer = read_number(), offset = read_number();
            arguments[at].data = buffer < 0 ? nullptr : buffers[buffer].data() + offset;
        }
        const char* failed;
        const Error error = baton_run(call.data(), call.size(), threads, &failed);
        write_bytes(error, error ? std::strlen(error) : 0);
        for (auto& buffer : buffers) write_bytes(buffer.data(), buffer.size());
    }
}
