"""An agent whose work is not a chat records its steps, and learns from a mistake. Needs no model."""

import json

from extractor import EpisodeManager

memory = EpisodeManager()


def load_settings(task_id, raw):
    goal = "Load the exported settings file"
    lessons = memory.recall(goal, scope="ops").lessons
    knows_better = any("utf-8-sig" in lesson.do for lesson in lessons)
    with memory.task(goal, task_id=task_id, scope="ops", derived_from=lessons) as task:
        task.step("Read the file", outcome=f"{len(raw)} bytes", routine=True)
        for encoding in ["utf-8-sig"] if knows_better else ["utf-8", "utf-8-sig"]:
            step = task.step(f"Parse it as {encoding}")
            try:
                settings = json.loads(raw.decode(encoding))
            except ValueError:
                task.mistake(
                    step, "Assumed there was no byte order mark", lesson="Decode exports as utf-8-sig"
                )
            else:
                episode = task.finish(f"Loaded {len(settings)} settings")
                print(f"{task_id}: {[step.text for step in episode.steps]}")
                return


exported = '{"colour": "green", "retries": 3}'.encode("utf-8-sig")
load_settings("settings-1", exported)
load_settings("settings-2", exported)
print("Now try: episodes show settings-1")
