"""Memory for the OpenAI Agents SDK. Needs OPENAI_API_KEY, GROQ_API_KEY and `pip install openai-agents`."""

import asyncio

from agents import Agent, RunConfig, Runner, function_tool
from agents.run import ModelInputData

from extractor import ConversationTracker, EpisodeManager


async def run_with_memory(agent, history, tracker, **whose):
    async def add_memory(call):
        given = call.model_data
        guidance = await tracker.abefore_model(given.input, tools=call.agent.tools, **whose)
        return ModelInputData(guidance.with_notes(given.input), guidance.added_to(given.instructions))

    config = RunConfig(call_model_input_filter=add_memory, tracing_disabled=True)
    result = await Runner.run(agent, history, run_config=config)
    await tracker.aafter_turn(result.to_input_list(), **whose)
    return result


@function_tool
def find_parcel(order: str) -> str:
    """Say where a parcel is."""
    return "lost in transit"


async def main(model=None):
    agent = Agent(
        name="Support", instructions="You are a shop's support agent.", tools=[find_parcel], model=model
    )
    with EpisodeManager() as memory, ConversationTracker(memory) as tracker:
        for day, text in [("monday", "My parcel is a week late."), ("tuesday", "My parcel has not arrived.")]:
            result = await run_with_memory(agent, text, tracker, conversation_id=day, user="u7")
            print(result.final_output)
            await memory.adrain()  # A server leaves this out: the worker extracts once it has gone quiet.


if __name__ == "__main__":
    asyncio.run(main())
