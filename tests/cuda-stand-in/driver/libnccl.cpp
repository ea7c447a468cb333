// A stand-in for NCCL, whose ranks meet in shared memory and so must be on one host.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "device.h"

extern "C" int cuStreamSynchronize(void* stream);

namespace {

enum Status { SUCCESS = 0, CUDA_ERROR = 1, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5 };

constexpr int UINT8 = 1, CUDA_LAUNCH_FAILED = 719, MAX_RANKS = 8;
constexpr size_t PIECE_BYTES = 1 << 20, MAIL_BYTES = 1 << 16;
// Real NCCL would wait for ever; a test should fail instead.
constexpr std::chrono::seconds TIMEOUT{120};

struct UniqueId {
    char name[128];
};

// What all ranks must agree on. NCCL demands that a gather which one rank captures is captured by all, and that they all
// launch the graphs of that same capture.
struct Gather {
    size_t bytes;
    // This counts the communicator's captured gathers up to this one, and is 0 if this one was not captured.
    uint64_t captured;

    bool operator==(const Gather&) const = default;
};

// Holds one piece of a message from one rank to another.
struct Mailbox {
    std::atomic<bool> is_full;
    // The whole message has this size, which its receiver must expect.
    size_t bytes;
    char piece[MAIL_BYTES];
};

struct Message {
    bool is_sent;
    int peer;
    char* data;
    size_t bytes, done = 0;
};

struct Meeting {
    std::atomic<uint64_t> arrivals;
    int devices[MAX_RANKS];
    Gather gathers[2][MAX_RANKS];
    char pieces[2][MAX_RANKS][PIECE_BYTES];
    Mailbox mail[MAX_RANKS][MAX_RANKS];
};

struct Communicator {
    Meeting* meeting;
    int rank, ranks;
    uint64_t round = 0, captured = 0;
    // Ranks that trade also wait for each other on the host, while a real GPU would get on with what is queued. So from
    // the first trade on, the communicator's work is not put off.
    bool has_traded = false;
    // Queued work may outlive the communicator, and then fails.
    std::shared_ptr<bool> aborted = std::make_shared<bool>(false);

    bool wait_for_all() {
        meeting->arrivals++;
        round++;
        auto deadline = std::chrono::steady_clock::now() + TIMEOUT;
        while (meeting->arrivals < round * ranks) {
            if (std::chrono::steady_clock::now() > deadline) return false;
            std::this_thread::sleep_for(std::chrono::microseconds(50));
        }
        return true;
    }

    bool all_gather(const char* from, char* to, Gather gather) {
        size_t bytes = gather.bytes;
        if (!stand_in::on_device(from, bytes) || !stand_in::on_device(to, bytes * ranks)) return false;
        for (size_t done = 0; done < bytes; done += PIECE_BYTES) {
            size_t piece = std::min(PIECE_BYTES, bytes - done);
            // Two sets are used by turns, since a rank can be at most one round ahead of the slowest.
            auto& pieces = meeting->pieces[round % 2];
            Gather* gathers = meeting->gathers[round % 2];
            std::memcpy(pieces[rank], from + done, piece);
            gathers[rank] = gather;
            bool met;
            stand_in::step_aside([&] { met = wait_for_all(); });
            if (!met || std::count(gathers, gathers + ranks, gather) != ranks) return false;
            for (int other = 0; other < ranks; other++) std::memcpy(to + other * bytes + done, pieces[other], piece);
        }
        return true;
    }

    // The messages of one group move side by side.
    bool trade(std::vector<Message> messages) {
        for (const Message& message : messages) {
            if (!stand_in::on_device(message.data, message.bytes)) return false;
        }
        auto deadline = std::chrono::steady_clock::now() + TIMEOUT;
        auto box_of = [&](const Message& message) -> Mailbox& {
            return message.is_sent ? meeting->mail[rank][message.peer] : meeting->mail[message.peer][rank];
        };
        auto can_move = [&](const Message& message) { return box_of(message).is_full != message.is_sent; };
        while (true) {
            for (Message& message : messages) {
                if (!can_move(message)) continue;
                Mailbox& box = box_of(message);
                size_t piece = std::min(MAIL_BYTES, message.bytes - message.done);
                if (message.is_sent) {
                    box.bytes = message.bytes;
                    std::memcpy(box.piece, message.data + message.done, piece);
                } else {
                    if (box.bytes != message.bytes) return false;
                    std::memcpy(message.data + message.done, box.piece, piece);
                }
                message.done += piece;
                box.is_full = message.is_sent;
            }
            std::erase_if(messages, [](const Message& message) { return message.done == message.bytes; });
            if (messages.empty()) return true;
            if (std::chrono::steady_clock::now() > deadline) return false;
            stand_in::step_aside([&] {
                while (std::ranges::none_of(messages, can_move) && std::chrono::steady_clock::now() <= deadline) {
                    std::this_thread::sleep_for(std::chrono::microseconds(50));
                }
            });
        }
    }
};

int queue_work(const Communicator& communicator, void* stream, std::function<int()> work) {
    if (stand_in::enqueue(stream, std::move(work)) != 0) return CUDA_ERROR;
    return communicator.has_traded && cuStreamSynchronize(stream) != 0 ? CUDA_ERROR : SUCCESS;
}

// What a thread has asked for since it started a group.
thread_local struct {
    bool is_open = false;
    Communicator* communicator = nullptr;
    void* stream = nullptr;
    std::vector<Message> messages;
} group;

// Outside a group, two ranks that both send first would wait for ever in real NCCL.
int add_to_group(Message message, int type, Communicator* communicator, void* stream) {
    if (type != UINT8 || message.peer < 0 || message.peer >= communicator->ranks) return INVALID_ARGUMENT;
    if (!group.is_open || stand_in::is_capturing(stream)) return INVALID_USAGE;
    group.communicator = communicator, group.stream = stream;
    return group.messages.push_back(message), SUCCESS;
}

}  // namespace

#define API extern "C" EXPORT int

extern "C" EXPORT const char* ncclGetErrorString(int) { return "refused by the stand-in for NCCL"; }

API ncclGetVersion(int* version) { return *version = 22105, SUCCESS; }

API ncclGetUniqueId(UniqueId* id) {
    long long now = std::chrono::steady_clock::now().time_since_epoch().count();
    *id = {};
    std::snprintf(id->name, sizeof id->name, "/baton-nccl-%d-%lld", getpid(), now);
    return SUCCESS;
}

API ncclCommInitRank(Communicator** out, int ranks, UniqueId id, int rank) {
    if (rank < 0 || rank >= ranks || ranks > MAX_RANKS) return INVALID_ARGUMENT;
    if (stand_in::current_device() < 0) return CUDA_ERROR;
    int file = shm_open(id.name, O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof(Meeting)) != 0) return SYSTEM_ERROR;
    void* mapped = mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapped == MAP_FAILED) return SYSTEM_ERROR;
    Communicator joined{static_cast<Meeting*>(mapped), rank, ranks};
    int* devices = joined.meeting->devices;
    devices[rank] = stand_in::current_device();
    bool met = joined.wait_for_all();
    shm_unlink(id.name);
    if (!met) return SYSTEM_ERROR;
    if (std::count(devices, devices + ranks, devices[rank]) > 1) return INVALID_USAGE;
    return *out = new Communicator(joined), SUCCESS;
}

API ncclAllGather(const char* from, char* to, size_t count, int type, Communicator* communicator, void* stream) {
    if (type != UINT8) return INVALID_ARGUMENT;
    Gather gather{count, stand_in::is_capturing(stream) ? ++communicator->captured : 0};
    auto work = [=, aborted = communicator->aborted] {
        return !*aborted && communicator->all_gather(from, to, gather) ? 0 : CUDA_LAUNCH_FAILED;
    };
    return queue_work(*communicator, stream, work);
}

API ncclGroupStart() { return group.is_open = true, SUCCESS; }

API ncclSend(char* from, size_t count, int type, int peer, Communicator* communicator, void* stream) {
    return add_to_group({true, peer, from, count}, type, communicator, stream);
}

API ncclRecv(char* to, size_t count, int type, int peer, Communicator* communicator, void* stream) {
    return add_to_group({false, peer, to, count}, type, communicator, stream);
}

API ncclGroupEnd() {
    if (!std::exchange(group.is_open, false)) return INVALID_USAGE;
    if (group.messages.empty()) return SUCCESS;
    auto work = [messages = std::exchange(group.messages, {}), communicator = group.communicator,
                 aborted = group.communicator->aborted] {
        return !*aborted && communicator->trade(messages) ? 0 : CUDA_LAUNCH_FAILED;
    };
    group.communicator->has_traded = true;
    return queue_work(*group.communicator, group.stream, work);
}

API ncclCommAbort(Communicator* communicator) {
    *communicator->aborted = true;
    munmap(communicator->meeting, sizeof(Meeting));
    return delete communicator, SUCCESS;
}
