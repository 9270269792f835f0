"""Memory for a Pydantic AI agent. Needs GROQ_API_KEY and `pip install pydantic-ai-slim`."""

import asyncio
from dataclasses import dataclass, replace

from pydantic_ai import Agent, InstructionPart, UserPromptPart
from pydantic_ai.capabilities import AbstractCapability

from extractor import ConversationTracker, EpisodeManager


@dataclass
class Episodes(AbstractCapability):
    """Gives an agent memory. It takes the user's id from the run's `deps`."""

    tracker: ConversationTracker

    async def before_model_request(self, ctx, request_context):
        messages = list(request_context.messages)
        parameters = request_context.model_request_parameters
        guidance = await self.tracker.abefore_model(
            messages, tools=parameters.function_tools, conversation_id=ctx.conversation_id, user=ctx.deps
        )
        for at, note in guidance.notes.items():
            messages[at] = replace(messages[at], parts=[*messages[at].parts, UserPromptPart(note)])
        if guidance.system:
            parts = [*(parameters.instruction_parts or []), InstructionPart(guidance.system)]
            parameters = replace(parameters, instruction_parts=parts)
        return replace(request_context, messages=messages, model_request_parameters=parameters)

    async def after_run(self, ctx, *, result):
        await self.tracker.aafter_turn(
            result.all_messages(), conversation_id=ctx.conversation_id, user=ctx.deps
        )
        return result


def find_parcel(order: str) -> str:
    """Say where a parcel is."""
    return "lost in transit"


async def main(model):
    with EpisodeManager() as memory, ConversationTracker(memory) as tracker:
        agent = Agent(
            model,
            instructions="You are a shop's support agent.",
            tools=[find_parcel],
            capabilities=[Episodes(tracker)],
        )
        for day, text in [("monday", "My parcel is a week late."), ("tuesday", "My parcel has not arrived.")]:
            result = await agent.run(text, conversation_id=day, deps="u7")
            print(result.output)
            await memory.adrain()  # A server leaves this out: the worker extracts once it has gone quiet.


if __name__ == "__main__":
    asyncio.run(main("groq:openai/gpt-oss-120b"))
