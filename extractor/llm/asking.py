"""Ask a question in the best form that the provider accepts, and remember which that is."""

import json
import logging
from typing import Any

from extractor.llm.failures import BadRequestError, OutOfRoomError, RequestTooLargeError
from extractor.llm.forms import Form, Question, Shape, forms_for, phrase, read_answer
from extractor.llm.meter import Meter
from extractor.llm.model import Model

log = logging.getLogger(__name__)


def ask(model: Model, question: Question, meter: Meter) -> dict[str, Any]:
    """Try each form in turn until the provider accepts one.

    Only an accepted form is remembered, so a conversation that is refused in every form changes nothing
    for the others.
    """
    *better, last = forms_to_try(model, question.shape)
    for form in better:
        try:
            return _ask_in(form, model, question, meter)
        except BadRequestError as error:
            if model.accepted_forms.get(_key(question.shape)) is form and not error.names_the_form:
                raise
            log.debug("%s Trying a plainer form than a %s.", error, form)
    return _ask_in(last, model, question, meter)


def forms_to_try(model: Model, shape: Shape) -> list[Form]:
    """The forms in order, starting from the one that the provider last accepted for this schema."""
    forms = forms_for(model.loaded_profile, shape)
    accepted = model.accepted_forms.get(_key(shape))
    return forms[forms.index(accepted) :] if accepted in forms else forms


def remember_form(model: Model, shape: Shape, form: Form) -> None:
    model.accepted_forms[_key(shape)] = form


def _ask_in(form: Form, model: Model, question: Question, meter: Meter) -> dict[str, Any]:
    messages, options = phrase(question, form, model.loaded_profile)
    reply = model.call(messages, meter, question.room, **options)
    remember_form(model, question.shape, form)
    try:
        return read_answer(reply, question.shape)
    except OutOfRoomError:
        if (question.room or 0) > model.largest_output:
            raise RequestTooLargeError(f"The answer is longer than {model.name} may write.") from None
        raise


def _key(shape: Shape) -> str:
    """Forms are remembered for each schema, since a provider may decode one strictly and not another."""
    return json.dumps(shape.schema)
