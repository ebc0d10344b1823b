"""Writes home-made tasks to `$APPWORLD_ROOT/data`. A script for AppWorld's own Python.

What it writes derives from AppWorld's apps, which may not be published in the clear. Never commit it.
"""

import json
import pathlib

from appworld.api_docs import prepare_api_docs
from appworld.apps import get_all_apps
from appworld.collections.models import ModelCollection
from appworld.common.constants import CANARY_STRING, DB_VERSION
from appworld.common.path_store import path_store

DATA = pathlib.Path(path_store.data)
USER = {"first_name": "Test", "last_name": "User", "email": "user@example.com", "phone_number": "5550100000"}
TASKS = {
    "train": {"name_1": ("first name", "Test"), "name_2": ("last name", "User")},
    "dev": {"birthday_1": ("birthday, as YYYY-MM-DD", "1990-01-02")},
    "test_normal": {"email_1": ("email address", "user@example.com")},
}
LABELS = {
    "the answer is right": "no_op_fail",
    "the task is closed": "no_op_fail",
    "the user stays": "no_op_pass",
}
EVALUATION = """
def evaluate(test, public_data, private_data, main_user, models, ground_truth_answer):
    task = models.end.supervisor.Task.all()[0]
    with test("the answer is right"):
        test.answer(task.answer, ground_truth_answer)
    with test("the task is closed"):
        test.case(task.status, "==", "success")
    with test("the user stays"):
        test.case(len(models.end.supervisor.Supervisor.all()), "==", 1)
"""


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content) if path.suffix == ".json" else content)


def write_world():
    (DATA / "base_dbs").mkdir(parents=True)
    models = ModelCollection.load(str(DATA / "base_dbs"), load_apps=get_all_apps(), create_db=True)
    models.admin.MainUser.create(**USER, birthday="1990-01-02").save()
    models.supervisor.Supervisor.create(**USER, birthday="1990-01-02").save()
    models.supervisor.Task.create(supervisor_id=1, instruction="Answer my question.").save()
    for app in get_all_apps(skip_admin=True):
        docs = prepare_api_docs(app) if app in ("supervisor", "api_docs") else []
        for doc in docs:
            models.api_docs.ApiDoc.create(app_name_=app, **{k: doc[k] for k in doc if k != "app_name"}).save()
        docs = {doc["api_name"]: {**doc, "canary_string": CANARY_STRING} for doc in docs}
        write(DATA / f"api_docs/standard/{app}.json", docs)


def write_task(task_id, subject, answer):
    counts = dict.fromkeys(["num_apps", "num_apis", "num_solution_code_lines"], 1)
    files = {
        "specs.json": {
            "instruction": f"What is my {subject}?",
            "supervisor": USER,
            "datetime": "2023-05-18T12:00:00",
            "db_version": DB_VERSION,
        },
        "ground_truth/metadata.json": {"mode": "minimal", "difficulty": 1, **counts},
        "ground_truth/answer.json": answer,
        "ground_truth/public_data.json": {},
        "ground_truth/private_data.json": {},
        "ground_truth/test_data.json": [
            {"requirement": key, "label": label} for key, label in LABELS.items()
        ],
        "ground_truth/evaluation.py": EVALUATION,
        **{f"dbs/{app}.jsonl": "" for app in get_all_apps()},
    }
    for name, content in files.items():
        write(DATA / "tasks" / task_id / name, content)


if __name__ == "__main__":
    write_world()
    for split, tasks in TASKS.items():
        write(DATA / f"datasets/{split}.txt", "\n".join(tasks))
        for task_id, (subject, answer) in tasks.items():
            write_task(task_id, subject, answer)
