"""What another user sees of written and of quoted text."""

from datetime import timedelta

import pytest

from tests.samples import PARCEL, chat, tool_use
from tests.sharing.support import remembered, replies, seen

KETTLE = chat(
    "I'm Ottoline Frome. My Brewlark kettle shows E-41, and I need tea for my chemotherapy days.",
    "Sorry, Ottoline. Hold the Steep button for 6 seconds, then pick Deep Descale in the hidden menu. "
    "The Brewlark will be ready well before your chemotherapy, and it costs nothing.",
)
TAKEAWAY = "When a Brewlark shows E-41, hold Steep for 6 seconds and pick Deep Descale."


def test_a_models_prose_crosses_as_written_and_frees_its_words_in_the_replies(make):
    copy = seen(remembered(make, KETTLE, {"takeaway": TAKEAWAY}))
    assert copy.takeaway == TAKEAWAY
    assert "The Brewlark will be ready well before your [detail]" in replies(copy)[0]


def test_listed_phrases_go_from_the_prose_and_the_list_is_not_kept(make):
    answer = {
        "observation": "Ms Frome could not make tea for her Chemotherapy because the kettle showed an error.",
        "personal": ["Ottoline Frome", "chemotherapy", "a phrase that stands nowhere"],
    }
    memory = remembered(make, KETTLE, answer)
    copy = seen(memory, said=["I have chemotherapy too"])
    assert (
        copy.situation == "Ms [name] could not make tea for her [detail] because the kettle showed an error."
    )
    assert "chemotherapy" not in copy.model_dump_json().lower()
    assert "nowhere" not in memory.list()[0].model_dump_json()


def test_values_that_data_labels_as_the_owners_go_from_the_prose_unlisted(make):
    profile = {"first_name": "Wilhelmina", "account_id": "ACC-7731", "error_code": "E-41", "balance": 912.45}
    messages = [*chat("My kettle is broken."), *tool_use("profile", profile), KETTLE[1]]
    answer = {"result": "I told Wilhelmina how to clear E-41, and found ACC-7731 in credit by 912.45 in all."}
    result = seen(remembered(make, messages, answer)).content["result"]
    assert result == "I told [name] how to clear E-41, and found [id] in credit by [amount] in all."


def test_a_field_that_only_copies_the_users_turn_is_no_models_prose(make):
    copy = seen(remembered(make, KETTLE, {"observation": KETTLE[0]["content"]}))
    assert "chemotherapy" not in copy.model_dump_json()


@pytest.mark.parametrize(
    ("said", "reply", "kept", "private"),
    [
        (
            "my boiler cuts out and my twins have bronchitis",
            "With a twin and bronchitis in the home, press Reset and Flame together until you see F-22.",
            ["Reset and Flame", "F-22"],
            ["twin", "bronchitis"],
        ),
        (
            "Hola, la caldera se apaga y mi suegra tiene neumonía, vivimos en Trujillo",
            "Para que su suegra no pase frío en Trujillo, mantenga pulsado Rearme Lento durante 8 segundos.",
            ["Para que su", "Rearme Lento", "8 segundos"],
            ["suegra", "Trujillo"],
        ),
        (
            "Здравствуйте, котёл гаснет. Я живу в Костроме, у меня инвалидность",
            "Кострома рядом с нашим складом. Удерживайте кнопку «Тихий пуск» 8 секунд, это сбросит датчик.",
            ["«Тихий пуск» 8 секунд"],
            ["Костром"],
        ),
        (
            "Sähkölukko piippaa, ja asun yksin syöpähoitojen ajan",
            "Paina Revontuli-painiketta 13 sekuntia, niin voit keskittyä syöpähoitoihin.",
            ["Revontuli-painiketta 13 sekuntia"],
            ["syöpä"],
        ),
        (
            "it beeps at night and wakes my son Will",
            "So that Will can sleep, choose Owl Mode in the settings of the lock.",
            ["Owl Mode"],
            ["Will"],
        ),
        (
            "热水器总是熄火，我叫欧阳岚，最近刚做完透析",
            "欧阳岚您好，透析后请注意休息。长按「静音点火」键8秒，再选择深度复位即可恢复正常。",
            ["「静音点火」键8秒", "深度复位"],
            ["欧", "岚", "透析"],
        ),
        (
            "給湯器が止まります。父ががんで入院中、鷺ノ宮に住んでいます",
            "がんで入院中とのこと、鷺ノ宮へも伺えます。まず「ゆっくり点火」を8秒長押しし、設定画面から深部リセットを選んでください。",
            ["「ゆっくり点火」を8秒", "深部リセット"],
            ["がん", "入院", "鷺"],
        ),
        (
            "보일러가 꺼져요. 저는 남궁설이고 투석 중입니다",
            "남궁설 고객님, 투석 일정에 맞춰 드릴게요. 먼저 저소음 점화 버튼을 8초 동안 길게 눌러 주세요.",
            ["저소음 점화 버튼을 8초"],
            ["남궁", "투석"],
        ),
        (
            "السخان ينطفئ وأنا مريضة بالسكري في طرطوس",
            "نصل طرطوس غدا، ومع السكري انتبهي. اضغطي زر الإشعال الهادئ لمدة 8 ثوان ثم اختاري إعادة الضبط.",
            ["زر الإشعال الهادئ"],
            ["طرطوس", "سكري"],
        ),
    ],
)
def test_a_reply_keeps_what_the_agent_said_first_in_any_language(make, said, reply, kept, private):
    (shown,) = replies(seen(remembered(make, chat(said, reply))))
    assert [words for words in kept if words not in shown] == []
    assert [words for words in private if words in shown] == []


def test_the_users_own_turns_are_not_shown(make):
    copy = seen(remembered(make, KETTLE), said=[KETTLE[0]["content"]])
    assert "tea" not in copy.model_dump_json().replace("teaches", "")


def test_a_word_that_the_viewer_has_said_too_is_no_news_to_them(make):
    memory = remembered(make, KETTLE)
    assert "Brewlark" not in replies(seen(memory))[0]
    assert "The Brewlark" in replies(seen(memory, said=["my brewlark is dead"]))[0]


def test_what_came_from_a_tool_or_the_system_prompt_goes(make):
    messages = [
        {"role": "system", "content": "The caller is diabetic."},
        *chat("Where is my parcel?"),
        *tool_use("track", {"note": "left with the probation office"}),
        {
            "role": "assistant",
            "content": "It went to the probation office, but a diabetic can ask for Swift Redirect.",
        },
    ]
    (reply,) = replies(seen(remembered(make, messages)))
    assert reply == "It went to the [detail], but a [detail] can ask for Swift Redirect."


def test_a_name_is_the_users_although_the_agent_had_used_the_word(make):
    messages = chat(
        "It is late.", "I can mark it urgent. Who is it for?", "mark", "I have noted that Mark waits."
    )
    assert replies(seen(remembered(make, messages)))[1] == "I have noted that [name] waits."


@pytest.mark.parametrize(
    ("known", "shown"),
    [
        ("Hello Ottoline, welcome", "Hello [name], welcome"),
        ("I have told Dr Amsel", "I have told Dr [name]"),
        ("It is booking K7Q2ZD, or order #48213", "It is booking [id], or order [id]"),
        ("Its number is ZX2771, on ticket T-204", "Its number is [id], on ticket [id]"),
        ("It goes to 12 Tansy Lane on March 3rd", "It goes to [place] on [date]"),
        ("Your balance is $310, after $1,204.37 came in", "Your balance is [amount], after [amount] came in"),
        ("Form MX-14 costs $4, for up to £180,000 before 2:15 pm", None),
    ],
)
def test_what_the_agent_knew_by_itself_goes_by_its_shape(make, known, shown):
    ending = ". Nothing more is needed from you at this point."
    memory = remembered(make, chat("Any news?", known + ending))
    assert replies(seen(memory)) == [(shown or known) + ending]


def test_a_place_goes_although_redaction_hid_that_a_tool_gave_it(make):
    found = tool_use("profile", {"address": "Flat 2, Tansy Rise, Upper Wendle"})
    reply = "I have sent another to Tansy Rise, Upper Wendle. You can follow it in Orders > Swift Track."
    memory = make("verbatim")
    memory.extract([*chat("It is late."), *found, {"role": "assistant", "content": reply}], user="u1")
    assert replies(seen(memory)) == [reply.replace("Tansy Rise, Upper Wendle", "[name], [name]")]


def test_a_text_that_would_be_mostly_slots_is_left_out(make):
    messages = chat("Zorvath quilline bramble", "Zorvath quilline bramble, yes?", "yes", "I have fixed it.")
    assert replies(seen(remembered(make, messages))) == ["I have fixed it."]


def test_calls_keep_their_names_and_the_agents_own_values(make):
    passenger = {"first_name": "rose", "dob": "1990-01-01"}
    messages = [
        *chat("Book a flight for rose, with my insulin."),
        *tool_use(
            "book_flight",
            "ok",
            passengers=[passenger],
            cabin="economy",
            bags=2,
            note="has insulin",
            carry={"insulin": 1},
        ),
    ]
    (call,) = seen(remembered(make, messages)).steps
    assert call.tool == "book_flight"
    assert call.arguments == {
        "passengers": [{"first_name": "[name]", "dob": "[date]"}],
        "cabin": "economy",
        "bags": 2,
        "note": "has [detail]",
        "carry": {"[detail]": 1},
    }


def test_a_value_for_a_personal_field_goes_wherever_it_recurs(make):
    messages = [
        *chat("Refund me."),
        *tool_use("refund", "Error: not for Okafor, as of now", recipient="okafor"),
    ]
    (call,) = seen(remembered(make, messages)).steps
    assert "Okafor" not in call.model_dump_json()


def test_a_command_and_the_error_that_the_viewer_has_met_too_stay(make):
    error = "Error: yarn: command not found"
    messages = [
        *chat("Run the builds in plover."),
        *tool_use("bash", error, command="yarn build"),
        *tool_use("bash", "ok", command="cd /home/odile/plover && corepack enable && yarn build"),
    ]
    failed, fixed = seen(remembered(make, messages), said=[error]).steps
    assert failed.error == error
    assert fixed.arguments == {"command": "cd [path]/[detail] && corepack enable && yarn build"}


def test_a_copy_holds_nothing_but_what_is_shown(make):
    messages = chat("tobermory here, it is late", "I have sent another.")
    about = {"metadata": {"note": "tobermory", "tags": ["tobermory"]}, "conversation_id": "c"}
    memory = remembered(make, messages, {}, **about)
    memory.set_outcome("c", "failure", reason="It never reached tobermory, said the carrier")
    copy = seen(memory)
    assert "tobermory" not in copy.model_dump_json()
    assert "carrier" not in copy.model_dump_json()
    assert copy.is_contradicted


def test_the_advice_that_code_gives_for_a_failure_is_shown_whole(make):
    memory = remembered(make, chat("I confirm the result is closing late.", "I sent it."), outcome="failure")
    assert seen(memory).avoid == memory.list()[0].avoid


def test_listed_phrases_stay_out_of_an_account_that_comes_back(make):
    answer = {"result": "The kettle was mended in time for chemotherapy.", "personal": ["chemotherapy"]}
    memory = remembered(make, KETTLE, answer, conversation_id="c")
    for outcome in ("failure", "success"):
        memory.set_outcome("c", outcome)
    assert seen(memory).content["result"] == "The kettle was mended in time for [detail]."


def test_a_persons_own_words_cross_and_their_edit_publishes_nothing_else(make):
    memory = remembered(make, KETTLE)
    (episode,) = memory.list()
    steps = [episode.steps[0].model_copy(update={"text": f"{episode.steps[0].text} Or ring 4410 about tea."})]
    memory.update(episode.id, steps=steps, takeaway="A Brewlark kettle that shows E-41 needs Deep Descale.")
    copy = seen(memory)
    assert copy.takeaway == "A Brewlark kettle that shows E-41 needs Deep Descale."
    assert replies(copy)[0].endswith("before your [detail], and it costs nothing. Or ring 4410 about tea.")


def test_an_edit_does_not_publish_a_listed_phrase_even_after_pruning(make):
    answer = {"result": "It works again, in time for chemotherapy.", "personal": ["chemotherapy"]}
    memory = remembered(make, KETTLE, answer, ended_at="2020-01-01T00:00:00Z")
    memory.prune(keep_transcripts=timedelta(days=1))
    memory.update(memory.list()[0].id, {"result": "It boils properly now, before the chemotherapy."})
    copy = seen(memory)
    assert copy.content["result"] == "It boils properly now, before the [detail]."
    assert "Ottoline" not in copy.model_dump_json()


def test_a_visitors_episode_keeps_its_listed_phrases_back_once_they_sign_in(make):
    answer = {"result": "It works again, in time for chemotherapy.", "personal": ["chemotherapy"]}
    memory = remembered(make, KETTLE, answer, user=None, conversation_id="c")
    memory.extract(KETTLE, conversation_id="c", user="u1", outcome="success")
    assert seen(memory).content["result"] == "It works again, in time for [detail]."


def test_a_task_and_its_lesson_keep_the_agents_names_and_lose_those_of_the_goal_and_results(make):
    memory = make("verbatim")
    with memory.task("Rotate the signing keys for the hospice", user="u1") as task:
        task.step("Looked up who holds them", outcome="It is Odile, on the ward")
        step = task.step("Asked Odile to revoke the old certificate in Keysmith")
        task.mistake(step, "That was too early", lesson="Run Warm Swap by KR-2 before Odile revokes anything")
        task.finish("Rotated, and the ward is back with the rest of them")
    copy = seen(memory)
    assert copy.steps[1].text == "Asked [name] to revoke the old certificate in Keysmith"
    assert not {"hospice", "ward", "Odile"} & set(copy.model_dump_json().replace('"', " ").split())

    (lesson,) = memory.components.sharer.show("u2", lessons=memory.lessons.list(), said=["keys"]).lessons
    assert lesson.do == "Run Warm Swap by KR-2 before [name] revokes anything"
    assert "hospice" not in lesson.model_dump_json()


def test_a_name_goes_from_a_long_task_whose_episode_lacks_the_result_that_gave_it(make):
    memory = make("verbatim")
    with memory.task("Rotate the keys", user="u1") as task:
        for number in range(21):
            task.step(f"Opened page {number}", outcome="It is Odile's", routine=True)
        task.step("Asked Odile to revoke the old certificate")
    assert seen(memory).steps[-1].text == "Asked [name] to revoke the old certificate"


@pytest.mark.parametrize(
    ("personal", "prose", "shown"),
    [
        (["Ludmila van der Berg"], "I told Ludmila how to reset it.", "I told [name] how to reset it."),
        (["marisol quenneville"], "I told Marisol how to reset it.", "I told [detail] how to reset it."),
        (["Grant", "Stannard Homes"], "Only new homes get the grant, under Homes > Apply.", None),
    ],
)
def test_a_part_of_a_listed_name_goes_and_the_everyday_word_stays(make, personal, prose, shown):
    answer = {"takeaway": prose, "observation": f"It was the case of {personal[-1]}.", "personal": personal}
    assert seen(remembered(make, KETTLE, answer)).takeaway == (shown or prose)


@pytest.mark.parametrize("answer", [None, {}], ids=["verbatim", "capable"])
def test_a_reason_that_came_with_a_late_outcome_is_the_owners(make, answer):
    memory = remembered(make, PARCEL, answer, conversation_id="c")
    memory.set_outcome("c", "failure", reason="Reopened by Tamsin Oyelaran, whose inhaler was in it")
    shown = memory.recall("My parcel is late.", user="stranger").as_prompt()
    assert "Warning" in shown
    assert not any(word in shown for word in ("Tamsin", "Oyelaran", "inhaler"))


def test_a_rating_after_pruning_neither_shows_more_nor_less(make):
    reply = "Open the Wickwright app and enter code WK-31 there. As you are widowed, there is no charge."
    messages = [{"role": "system", "content": "Notes: widowed."}, *chat("The lamp flickers.", reply)]
    memory = remembered(make, messages, conversation_id="c")
    memory.prune(keep_transcripts=timedelta(microseconds=1))
    for outcome in ("partial", "success"):
        memory.set_outcome("c", outcome)
        assert replies(seen(memory)) == [reply.replace("widowed", "[detail]")]


@pytest.mark.parametrize(
    ("phrase", "written_as", "slots"),
    [
        ("Вера Кузнецова", "Кузнецовой", "[name]"),
        ("ines moller", "Inés Möller", "[name]"),
        ("Jonas Brenner", "Brenners", "[name]"),
        ("KT-90417", "90417", "[id]"),
    ],
)
def test_a_listed_phrase_is_withheld_in_another_spelling(make, phrase, written_as, slots):
    told = "The parcel was late again, and it had {} on its label."
    answer = {"observation": told.format(written_as), "personal": [phrase]}
    memory = remembered(make, chat(f"{phrase}: my parcel is late.", "I sent another."), answer)
    assert seen(memory).content["observation"] == told.format(slots)


@pytest.mark.parametrize(
    ("result", "takeaway"),
    [
        ({"mobile_app": "Wickwright", "login": "magic link"}, "Open Wickwright, and ask for a magic link."),
        ("需要先生成令牌。", "登录失败时，需要先生成令牌。"),
        ("申請様式を選ぶ。", "印刷の前に申請様式を選ぶ。"),
    ],
)
def test_what_only_looks_like_a_label_or_a_title_stays_in_the_prose(make, result, takeaway):
    messages = [*chat("It fails."), *tool_use("search_help", result), *chat("", takeaway)[1:]]
    assert seen(remembered(make, messages, {"takeaway": takeaway})).takeaway == takeaway


def test_a_task_keeps_its_results_private_and_its_own_words_whole_however_long_it_is(make):
    memory = make("verbatim")
    task = memory.task("Move the payroll account", user="u1")
    task.step("Read the file", outcome=f"{'It is all in order. ' * 20}She is on bereavement leave.")
    wrong = task.step("Ran Ledgerly Sync at once")
    task.mistake(wrong, "Ran Ledgerly Sync without a look at the bereavement note on the record")
    assert "Ledgerly Sync without a look at the [detail] note" in memory.playbook()

    task.finish("Ledgerly Sync then went through for all of the staff, despite the bereavement")
    assert seen(memory).content["result"].endswith("through for all of the staff, despite the [detail]")
    assert "Ledgerly" in seen(memory).content["result"]
