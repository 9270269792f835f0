"""The answer type that LangMem is given when we want a list back."""

from typing import Any

from pydantic import BaseModel, create_model


def list_answer(name: str, array: dict[str, Any], shared: dict[str, Any] | None = None) -> type[BaseModel]:
    """The model is shown `array`, but LangMem accepts anything: one bad item must not lose the others."""
    schema = {"type": "object", "properties": {name: array}, "required": [name]}

    class Answer(BaseModel):
        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            # Not WithJsonSchema: Pydantic refuses references inside it, and nested models need them.
            return schema | ({"$defs": shared} if shared else {})

    fields: dict[str, Any] = {name: (Any, None)}
    return create_model(name.capitalize(), __base__=Answer, __doc__=f"Record the {name}.", **fields)
