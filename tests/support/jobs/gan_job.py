"""In DCGAN's style: two models, two optimizers, three backward passes a batch, and the user's own ranges."""

import torch
from job_parts import DEVICE, WIDTH, mlp, print_fingerprint, write_ledger
from torch.profiler import record_function

generator, critic = mlp(8, 2 * WIDTH, WIDTH).to(DEVICE), mlp(WIDTH, 4 * WIDTH, 1).to(DEVICE)
generators_optimizer, critics_optimizer = (
    torch.optim.Adam(each.parameters()) for each in (generator, critic)
)


def one_batch():
    critic.zero_grad()
    critic(torch.rand(256, WIDTH, device=DEVICE)).mean().backward()
    fake = generator(torch.randn(256, 8, device=DEVICE))
    (-critic(fake.detach()).mean()).backward()
    critics_optimizer.step()
    generator.zero_grad()
    critic(fake).mean().backward()
    with record_function("update"):
        generators_optimizer.step()


for _ in range(20):
    with record_function("iteration"):
        one_batch()
print_fingerprint(generator, critic)
write_ledger({"generator": generator, "critic": critic}, one_batch)
