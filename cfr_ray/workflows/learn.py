"""`learn`: Algorithm 1 of the CF-Router paper."""

from cfr_ray.workflows.learn_steps import LearnResult, LearnSteps


def learn(steps: LearnSteps) -> LearnResult:
    """`domains` are those that train side by side, which on one machine is usually one."""
    with steps:
        for domains in steps.unlearned(steps.check()):
            encoded = steps.encode(domains)
            moments = steps.reduce_moments(encoded)
            heads = steps.solve_heads(encoded)
            trained = steps.train_experts(encoded)
            experts = steps.choose_experts(encoded, heads, trained)
            steps.solve_and_release(encoded, moments, experts)
        return steps.result()
