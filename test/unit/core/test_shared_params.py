from msgspec.structs import replace

from baton.core.messages import Grammar, SamplingParams, Submit
from baton.core.shared_params import SharedParams, SharedParamsSender, unpacked
from baton.core.tokens import packed, packed_bias
from baton.utils.rpc import decoder, encode

BULKY = SamplingParams(logit_bias=packed_bias(dict.fromkeys(range(1000), 1.0)), grammar=Grammar("start: /a/"))


def test_the_prompts_of_a_batch_send_their_bulk_once_and_hold_one_copy():
    sharer, batch = SharedParamsSender(), [Submit(id, packed([id]), replace(BULKY, seed=id)) for id in range(100)]
    data = encode([message for submit in batch for message in sharer.pack(submit)])
    assert len(data) < 2 * len(encode(BULKY))
    shared, *slim = decoder(list[SharedParams | Submit]).decode(data)
    arrived = [unpacked(submit, shared.params) for submit in slim]
    assert arrived == batch and len({id(submit.params.logit_bias) for submit in arrived}) == 1
    assert [message for id in range(100) for message in sharer.release(id)] == [SharedParams(shared.key)]
    assert isinstance(sharer.pack(batch[0])[0], SharedParams)


def test_an_ordinary_request_travels_as_it_is():
    sharer, submit = SharedParamsSender(), Submit(0, packed([1]), SamplingParams(stop_token_ids=(1, 2)))
    assert (sharer.pack(submit), sharer.release(0)) == ([submit], [])
