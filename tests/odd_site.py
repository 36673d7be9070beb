"""The fednpg command, with a site that misbehaves or is watched. The first argument says how.

die:KIND:K    it is killed by a request of that kind in iteration K
drop          it hangs up once at each kind of reply, each time after three reports
late:S        from iteration 3 on, each report takes S seconds
rubbish       from iteration 3 on, its reports have the right size and random content
watch:FILE    it writes each part of a mask, and each batch's cohort, to the file
"""

import hashlib
import os
import signal
import sys
import time
from dataclasses import replace

from fednpg.cli import main
from fednpg.engines.processes import prepare_this_process

prepare_this_process()

from fednpg.aggregation.masks import Masks  # noqa: E402
from fednpg.engines.grpc.dial import Connection  # noqa: E402
from fednpg.federation import messages  # noqa: E402
from fednpg.federation.agent import Agent  # noqa: E402
from fednpg.federation.client import Client  # noqa: E402

how, *details = sys.argv.pop(1).split(":")
handle, send, draw, dropped = Client.handle, Connection.send, Masks._next, []
sample, batches = Agent.sample, []


def note(*words):
    with open(details[0], "a") as file:
        print(*words, file=file)


def odd_handle(agent, request):
    reply = handle(agent, request)
    iteration, report = agent.replica.shared.iteration, messages.kind(reply) is messages.Counts
    if how == "die" and [messages.kind(request).__name__, str(iteration)] == details:
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "late" and report and iteration >= 3:
        time.sleep(float(details[0]))
    if how == "rubbish" and report and iteration >= 3:
        message = messages.unpack(reply)
        return messages.pack(reply[:3], replace(message, payload=os.urandom(len(message.payload))))
    if how == "watch" and report:
        batch = hashlib.sha256(batches[-1].rewards).hexdigest()
        note("batch", batch, messages.unpack(request).participants[6:].hex())
    return reply


def odd_send(stream, reply):
    stream.reports = getattr(stream, "reports", 0) + (
        reply[3] == messages.KINDS.index(messages.Counts)
    )
    if stream.reports >= 3 and (kind := messages.kind(reply).__name__) not in dropped:
        dropped.append(kind)
        print("dropped at", kind, file=sys.stderr, flush=True)
        raise ConnectionError
    send(stream, reply)


def watched(masks, size):
    for adds, part in draw(masks, size):
        note("mask", *(part[at : at + 8].hex() for at in range(len(part) - 7)[:24]))
        yield adds, part


Client.handle = odd_handle
Agent.sample = lambda *it: batches.append(sample(*it)) or batches[-1]
if how == "drop":
    Connection.send = odd_send
if how == "watch":
    Masks._next = watched
main()
