"""`from common.llm import LLM`, to subclass. The code is in common/workloads/llm/."""

from common.workloads.llm.workload import LLM, next_token_loss

__all__ = ["LLM", "next_token_loss"]
